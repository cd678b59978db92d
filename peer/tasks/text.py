"""A byte-level GPT on any text.

The text is cut into blocks. Every twentieth is held out, the rest are dealt to the shards, and no window
crosses a block's edge.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from peer.errors import UsageError
from peer.tasks.corpus import Corpus, open_corpus
from peer.tasks.gpt import GPT
from peer.tasks.schedules import SCHEDULES
from peer.tasks.task import Options, Task, check_choice

MOST_BLOCKS = 4096
HOLD_OUT_EVERY = 20
HELD_OUT_WINDOWS = 192


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    heads: int
    context: int
    batch: int
    lr: float
    steps: int


SIZES = {
    "tiny": Size(layers=2, width=64, heads=2, context=64, batch=8, lr=1e-2, steps=2000),
    "small": Size(layers=5, width=128, heads=4, context=128, batch=16, lr=2e-3, steps=4000),
    "medium": Size(layers=6, width=384, heads=6, context=256, batch=32, lr=1e-3, steps=5000),
    "large": Size(layers=14, width=768, heads=12, context=512, batch=16, lr=4e-4, steps=10_000),
}


class Windows:
    def __init__(self, corpus: Corpus, length: int) -> None:
        self._corpus = corpus
        self._length = length
        self.block = max(corpus.size // MOST_BLOCKS, 4 * length)
        self.blocks = corpus.size // self.block

    def take(self, blocks: Tensor, generator: torch.Generator) -> Tensor:
        """One window from a random place in each block."""
        offsets = torch.randint(self.block - self._length + 1, blocks.shape, generator=generator)
        places: Iterable[tuple[int, int]] = zip(blocks.tolist(), offsets.tolist(), strict=True)
        raw = bytearray().join(self._read(*place) for place in places)
        return torch.frombuffer(raw, dtype=torch.uint8).view(len(blocks), -1).long()

    def _read(self, block: int, offset: int) -> bytes:
        start, end, length = block * self.block + offset, (block + 1) * self.block, self._length
        window = self._corpus.read(start, min(start + 2 * length, end))[:length]
        # Line ends of two bytes can leave too little before the block's edge.
        return window if len(window) == length else self._corpus.read(end - 2 * length, end)[-length:]


def text(options: Options) -> Task:
    check_choice("--size", options.size, SIZES)
    size, shard, device = SIZES[options.size or "tiny"], options.shard, options.device
    batch, corpus = options.batch_size or size.batch, open_corpus(options.data)
    windows = Windows(corpus, size.context + 1)
    blocks = torch.arange(windows.blocks)
    held_out, training = blocks[::HOLD_OUT_EVERY], blocks[blocks % HOLD_OUT_EVERY != 0]
    if len(training) < shard.count:
        least = (shard.count + 1 + (shard.count - 1) // (HOLD_OUT_EVERY - 1)) * windows.block
        raise UsageError(
            f"--data: {options.data or 'the library of this Python'} has {corpus.size} bytes of text, "
            f"and this size and number of shards take at least {least}"
        )
    regions = torch.arange(len(training)) * shard.count // len(training)
    own, generator = training[shard.rows(regions, options.skew)], options.generator()
    spread = torch.arange(HELD_OUT_WINDOWS) * len(held_out) // HELD_OUT_WINDOWS
    test = windows.take(held_out[spread], torch.Generator().manual_seed(0)).to(device)
    model = GPT(size.layers, size.width, size.heads, size.context).to(device)

    def batches() -> Iterator[Tensor]:
        while True:
            chosen = own[torch.randint(len(own), (batch,), generator=generator)]
            yield windows.take(chosen, generator).to(device)

    def loss(tokens: Tensor) -> Tensor:
        return cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    def evaluate() -> dict[str, float]:
        return {"loss": sum(float(loss(part)) * len(part) for part in test.split(batch)) / len(test)}

    groups = [
        {"params": [weight for weight in model.parameters() if weight.dim() > 1], "weight_decay": 0.1},
        {"params": [weight for weight in model.parameters() if weight.dim() == 1], "weight_decay": 0.0},
    ]
    return Task(
        model,
        torch.optim.AdamW(groups, lr=size.lr if options.lr is None else options.lr, betas=(0.9, 0.95)),
        batches(),
        loss,
        evaluate,
        schedule=SCHEDULES["warmup-cosine"],
        settings={"steps": size.steps},
        clip=1.0,
        generator=generator,
    )
