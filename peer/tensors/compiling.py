"""The process that compiles a codec's kernels: `python -m peer.tensors.compiling CODEC DEVICE FOLDER`.

It uses Inductor, the compiler behind `torch.compile`, ahead of time and for any number of blocks. A kernel
reaches the folder only after it has run on the device and agreed with the host's arithmetic.
"""

import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from peer.tensors import kernels
from peer.tensors.codecs import BLOCK, CODECS, Codec
from peer.tensors.devices import DEVICE_PIECE, HOST
from peer.tensors.fusing import KERNELS, Fused, load, package_path

Kernel = Callable[..., Sequence[Tensor]]

USUAL_BLOCKS = 1 << 14  # the compiler tunes for the size of its example
OPTIONS = {"emulate_precision_casts": True, "compile_threads": 1}  # a step is used as it was rounded


class _AsSums(TorchFunctionMode):
    """Spells out the calls that would go to a library, where nothing can be fused with them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.matmul:
            left, right = args
            return sum(left[..., at, None] * right[..., None, at, :] for at in range(left.shape[-1]))
        if func is nn.functional.embedding_bag:
            indices, table = args[:2]
            return sum(nn.functional.embedding(column, table) for column in indices.unbind(1))
        if func is Tensor.dot:
            return (args[0] * args[1]).sum()
        return func(*args, **(kwargs or {}))


class _Traced(nn.Module):
    def __init__(self, kernel: Kernel, codec: Codec) -> None:
        super().__init__()
        self._kernel = kernel
        self._codec = codec

    def forward(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        with _AsSums():
            return self._kernel(self._codec, *tensors)


def example(kernel: Kernel, codec: Codec, blocks: int, device: torch.device) -> list[Tensor]:
    """A kernel's arguments. They are multiples of 1/256, so that no order of summation rounds."""
    generator = torch.Generator().manual_seed(blocks)
    r, x, y = torch.randn(3, blocks * BLOCK, generator=generator).mul_(256).round_().div_(256)
    signs = codec.signs(b"example", HOST)
    rest = [x] if kernel is kernels.offer else codec.pack(torch.cat([x, y]), signs)
    return [tensor.to(device, copy=True) for tensor in (signs, r, *rest)]


def export(kernel: Kernel, codec: Codec, device: torch.device) -> ExportedProgram:
    # The codec's cached tables must exist before tracing, which would cache stand-ins.
    kernel(codec, *example(kernel, codec, 2, device))
    tensors = example(kernel, codec, USUAL_BLOCKS, device)
    blocks = Dim("blocks", min=2, max=DEVICE_PIECE // BLOCK)
    each = [len(tensor) // USUAL_BLOCKS for tensor in tensors[1:]]
    shapes = [None, *({0: blocks if count == 1 else count * blocks} for count in each)]
    return torch.export.export(_Traced(kernel, codec), (tensors,), dynamic_shapes=(shapes,), strict=False)


def check(fused: Fused, kernel: Kernel, codec: Codec, device: torch.device) -> None:
    for blocks in (2, 1001, 2 * USUAL_BLOCKS):
        given, expected = example(kernel, codec, blocks, device), example(kernel, codec, blocks, HOST)
        results = fused(list(given))
        got = [tensor.cpu() for tensor in (given[1], *results)]  # first the reference, as the kernel left it
        wanted = [expected[1], *kernel(codec, *expected)]
        if kernel is kernels.mix:
            agrees = torch.allclose(got.pop(), wanted.pop(), rtol=1e-3) and all(map(_same_bits, got, wanted))
        else:  # a GPU divides a little differently, which may move a value that lies between two levels
            ours, theirs = (codec.unpack(side[3:], expected[0]) for side in (got, wanted))
            moved = float((ours != theirs).float().mean())
            agrees = all(map(_same_bits, got[:3], wanted[:3])) and moved < 0.01
        if not agrees:
            raise RuntimeError(f"the fused {kernel.__name__} differs from its definition, at {blocks} blocks")


def build(name: str, device: torch.device, folder: Path) -> None:
    from torch._inductor import aoti_compile_and_package

    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for kernel in KERNELS:
            draft = package_path(Path(scratch), name, kernel.__name__)
            program = export(kernel, CODECS[name], device)
            aoti_compile_and_package(program, package_path=str(draft), inductor_configs=dict(OPTIONS))
            check(load(draft, device), kernel, CODECS[name], device)
            draft.replace(folder / draft.name)


def _same_bits(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.view(torch.int32), other.view(torch.int32))


def main(name: str, device_name: str, folder: str) -> None:
    torch.set_num_threads(1)
    if (device := torch.device(device_name)).type == "cuda":
        torch.cuda.set_device(device)
    try:
        build(name, device, Path(folder))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
