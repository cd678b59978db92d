"""The two computations of a gossip exchange, on one piece. They run as written, or fused."""

from collections.abc import Sequence

import torch
from torch import Tensor

from peer.tensors.codecs import Codec


def offer(codec: Codec, signs: Tensor, r: Tensor | None, x: Tensor) -> Sequence[Tensor]:
    """The least and the greatest of x, then the sections of q = encode(x - r). It uses up x."""
    return [*torch.aminmax(x), *codec.pack(x if r is None or codec.lossless else x.sub_(r), signs)]


def mix(codec: Codec, signs: Tensor, r: Tensor | None, *both: Tensor) -> Sequence[Tensor]:
    """From our message and then theirs: q_j - q_i and its sum of squares, after r += (q_i + q_j) / 2."""
    q = codec.unpack(both, signs).view(2, -1)
    q_i, q_j = q[0], q[1]
    difference = q_j - q_i
    if r is not None:
        if codec.lossless:
            r.zero_()
        r.add_(q_i.add_(q_j).float(), alpha=0.5)
    return [difference, difference.dot(difference)]
