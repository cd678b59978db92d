"""Keep our sockets and locks out of forked children, such as DataLoader workers.

A child that outlives a killed parent would otherwise hold its port and its state folder, and its
neighbours would see live connections.
"""

import contextlib
import ipaddress
import os
import socket
import stat
from collections.abc import Iterator
from pathlib import Path

from peer.address import Address

_ours: list[object] = []


@contextlib.contextmanager
def keep_from_children(
    port: int | None = None, remote: Address | None = None, file: Path | None = None
) -> Iterator[None]:
    """Name descriptors by their listening port, their far end or their file: gRPC does not expose them."""
    info = file.stat() if file else None
    key = (info.st_dev, info.st_ino) if info else remote or port
    _ours.append(key)
    try:
        yield
    finally:
        _ours.remove(key)


def _keys(descriptor: int) -> Iterator[object]:
    info = os.fstat(descriptor)
    if not stat.S_ISSOCK(info.st_mode):
        yield info.st_dev, info.st_ino
        return
    with socket.socket(fileno=os.dup(descriptor)) as copy:
        if copy.family in (socket.AF_INET, socket.AF_INET6) and copy.type == socket.SOCK_STREAM:
            yield copy.getsockname()[1]
            host, port = copy.getpeername()[:2]
            ip = ipaddress.ip_address(host)
            yield Address(str(getattr(ip, "ipv4_mapped", None) or ip), port)


def _close_in_child() -> None:
    if not _ours:
        return
    with Path(os.devnull).open("rb") as nothing:
        for entry in list(Path("/dev/fd").iterdir()):
            with contextlib.suppress(OSError):
                if any(key in _ours for key in _keys(int(entry.name))):
                    os.dup2(nothing.fileno(), int(entry.name))  # the number stays taken


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
