"""The dashboard and `/metrics`, from nothing but a callable that returns a peer's status."""

from peer.dashboard.server import serve

__all__ = ["serve"]
