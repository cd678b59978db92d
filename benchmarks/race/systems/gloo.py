"""What the systems on gloo share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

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
    """A reduce-scatter and an all-gather: 2(n-1)/n bytes a weight, and the scales."""
    peers, rank = group.size(), group.rank()
    others = [(rank + offset) % peers for offset in range(1, peers)]
    padded = torch.nn.functional.pad(values, (0, -len(values) % (peers * BLOCK)))
    parts = _encode(padded.view(peers, -1, BLOCK))
    terms, sums = parts.clone(), torch.empty_like(parts)
    # gloo sends only once the receiver has asked. In its all-to-all the asking queues behind the data.
    for_terms = [group.recv([terms[other]], other, 0) for other in others]
    for_sums = [group.recv([sums[other]], other, 1) for other in others]
    sends = [group.send([parts[other]], other, 0) for other in others]
    # After a loss the live peers still get an answer, so that none of them waits for a timeout.
    sums[rank] = _encode(
        _decode(terms).sum(0) if _succeed(for_terms) else torch.full_like(_decode(terms[0]), math.nan)
    )
    for other in others:
        with suppress(RuntimeError):
            sends.append(group.send([sums[rank]], other, 1))
    if not _succeed(for_sums + sends) or (total := _decode(sums)).isnan().any():
        raise RuntimeError("a peer was lost during the round, or its weights are not finite")
    return total.flatten()[: len(values)]


def _succeed(works: list[dist.Work]) -> bool:
    succeeded = True
    for work in works:
        try:
            work.wait()
        except RuntimeError:
            succeeded = False
    return succeeded


def _encode(blocks: Tensor) -> Tensor:
    scales = (blocks.abs().amax(-1, keepdim=True) / 127).clamp_min(1e-30).bfloat16()
    codes = (blocks / scales).round().clamp(-127, 127).to(torch.int8)
    return torch.cat([codes, scales.view(torch.int8)], -1)


def _decode(codes: Tensor) -> Tensor:
    return codes[..., :BLOCK].float() * codes[..., BLOCK:].contiguous().view(torch.bfloat16)
