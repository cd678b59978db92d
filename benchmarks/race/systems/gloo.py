"""What the systems on gloo share."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.race.job import Job

BLOCK = 256  # weights that share a scale


@contextmanager
def process_group(job: Job) -> Iterator[dist.ProcessGroup]:
    dist.init_process_group("gloo", job.path("gloo").as_uri(), world_size=job.peers, rank=job.rank)
    assert dist.group.WORLD
    yield dist.group.WORLD
    dist.barrier()


def sum_in_8_bits(values: Tensor, group: dist.ProcessGroup) -> Tensor:
    """A reduce-scatter and an all-gather, each one all-to-all: 2(n-1)/n bytes a weight, and the scales."""
    peers = group.size()

    def swap(codes: Tensor) -> Tensor:
        received = torch.empty_like(codes)
        group.alltoall_base(received, codes, [], [], dist.AllToAllOptions()).wait()
        return _decode(received)

    padded = torch.nn.functional.pad(values, (0, -len(values) % (peers * BLOCK)))
    own_part = swap(_encode(padded.view(peers, -1, BLOCK))).sum(0)
    return swap(_encode(own_part).repeat(peers, 1, 1)).flatten()[: len(values)]


def _encode(blocks: Tensor) -> Tensor:
    scales = (blocks.abs().amax(-1, keepdim=True) / 127).clamp_min(1e-30).bfloat16()
    codes = (blocks / scales).round().clamp(-127, 127).to(torch.int8)
    return torch.cat([codes, scales.view(torch.int8)], -1)


def _decode(codes: Tensor) -> Tensor:
    return codes[..., :BLOCK].float() * codes[..., BLOCK:].contiguous().view(torch.bfloat16)
