"""PyTorch training across machines, with no coordinator."""

from importlib import import_module
from typing import TYPE_CHECKING

from peer.algorithms.base import Algorithm
from peer.errors import PeerError, PeerTimeoutError, RefusedError, UsageError

if TYPE_CHECKING:
    from peer.node import AsyncNode, Average, Node
    from peer.training.joining import join
    from peer.training.swarm import Swarm

__all__ = [
    "Algorithm",
    "AsyncNode",
    "Average",
    "Node",
    "PeerError",
    "PeerTimeoutError",
    "RefusedError",
    "Swarm",
    "UsageError",
    "join",
]

# Loaded on first use, so that commands which need no torch do not wait for it.
_HOMES = {
    "AsyncNode": "peer.node",
    "Average": "peer.node",
    "Node": "peer.node",
    "Swarm": "peer.training.swarm",
    "join": "peer.training.joining",
}


def __getattr__(name: str) -> object:
    if name == "graphs":
        return import_module("peer.graphs")
    if name not in _HOMES:
        raise AttributeError(f"module 'peer' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)
