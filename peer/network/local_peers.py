"""The peers that run on this machine: one empty file each, named after its address."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, unquote

import platformdirs

from peer.address import Address, parse_address
from peer.errors import UsageError


def _entry(address: Address) -> Path:
    return _folder() / quote(str(address), safe="")


def _folder() -> Path:
    return platformdirs.user_cache_path("peer", appauthor=False) / "live"


@contextlib.contextmanager
def registered(address: Address) -> Iterator[None]:
    # A convenience for `peer status`; a read-only home must not stop training.
    with contextlib.suppress(OSError):
        _folder().mkdir(parents=True, exist_ok=True)
        _entry(address).touch()
    try:
        yield
    finally:
        forget(address)


def forget(address: Address) -> None:
    with contextlib.suppress(OSError):
        _entry(address).unlink()


def addresses() -> list[Address]:
    """The newest first. Peers that were killed are among them."""
    found = []
    for path in _folder().glob("*"):
        with contextlib.suppress(OSError, UsageError):
            found.append((path.stat().st_mtime, parse_address(unquote(path.name))))
    return [address for _, address in sorted(found, reverse=True)]
