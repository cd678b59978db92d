"""Messages from rank 0 to the other ranks."""

import contextlib
import json
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from peer.errors import PeerError

INLINE = 1024  # most messages take one broadcast of this many bytes
PATIENCE = timedelta(days=20)  # rank 0 may wait for other peers for as long as it takes


def in_site(model: nn.Module) -> bool:
    if not (dist.is_available() and dist.is_initialized() and isinstance(model, nn.Module)):
        return False
    return dist.get_world_size() > 1 or any(map(is_sharded, model.parameters()))


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")


class Ranks:
    def __init__(self) -> None:
        # On the host, so that waiting here occupies no GPU and trips no NCCL watchdog.
        self._group: dist.ProcessGroup | None = dist.new_group(backend="gloo", timeout=PATIENCE)
        self.leads = dist.get_rank() == 0

    @property
    def group(self) -> dist.ProcessGroup:
        if self._group is None:
            raise PeerError("this peer has left the swarm")
        return self._group

    def share(self, message: object = None) -> Any:
        return json.loads(bytes(self.share_bytes(json.dumps(message).encode())))

    def share_bytes(self, data: bytes | memoryview = b"") -> memoryview:
        """Rank 0's `data`, on every rank."""
        head = np.zeros(8 + INLINE, np.uint8)
        if self.leads:
            head.data[: 8 + min(len(data), INLINE)] = len(data).to_bytes(8, "little") + bytes(data[:INLINE])
        self._broadcast(head)
        size = int.from_bytes(head.data[:8], "little")
        if size <= INLINE:
            return head[8 : 8 + size].copy().data
        body = np.frombuffer(data, np.uint8).copy() if self.leads else np.empty(size, np.uint8)
        self._broadcast(body)
        return body.data

    def add_up(self, values: torch.Tensor) -> None:
        with _naming_a_lost_rank():
            dist.all_reduce(values, group=self.group)

    def close(self) -> None:
        if dist.is_initialized():
            with contextlib.suppress(ValueError):  # the script has destroyed all groups already
                dist.destroy_process_group(self.group)
        # Its threads end with its last reference. One that frees a tensor as Python exits aborts the process.
        self._group = None

    def _broadcast(self, array: Any) -> None:
        with _naming_a_lost_rank():
            dist.broadcast(torch.from_numpy(array), 0, group=self.group)


@contextlib.contextmanager
def _naming_a_lost_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerError("another rank of this site is gone, so the peer cannot go on") from error
