"""Each codec's speed, and the cost of one exchange. On a CPU the times are one thread's processor time."""

import argparse
import time
from collections.abc import Callable

import torch
from torch import nn

from peer.algorithms.gossip import Gossip
from peer.algorithms.pacing import Policy
from peer.algorithms.progress import Progress
from peer.tensors.codecs import CODECS, Cast
from peer.tensors.fusing import Fuser
from peer.tensors.heading import Heading
from peer.tensors.manifest import Manifest
from peer.tensors.replica import Replica

SMALL = [(4096, 1), (4096, 16), (25_600, 20), (102_400, 1), (102_400, 50)]  # weights, and tensors


def seconds(work: Callable[[], object], device: torch.device, calls: int) -> float:
    """The best of five means. A GPU's work is timed on the wall, launches and transfers included."""

    def clock() -> float:
        if device.type != "cuda":
            return time.thread_time()
        torch.cuda.synchronize(device)
        return time.perf_counter()

    def mean() -> float:
        started = clock()
        for _ in range(calls):
            work()
        return (clock() - started) / calls

    work()
    return min(mean() for _ in range(5))


class End:
    def __init__(
        self, name: str, weights: int, tensors: int, device: torch.device, fuser: Fuser | None
    ) -> None:
        model = nn.ParameterList([torch.ones(weights // tensors, device=device) for _ in range(tensors)])
        for weight in model:
            weight.data.add_(torch.randn_like(weight), alpha=0.1)
        optimizer = torch.optim.SGD(model.parameters())
        self.replica = Replica(Manifest(model, optimizer))
        heading = Heading(self.replica, optimizer, self.replica.manifest.weights)
        gossip = Gossip(self.replica, heading, Progress(time.monotonic), Policy(name), time.thread_time)
        gossip.fuser, gossip.progress.own_steps = fuser, 100
        self.edge = gossip.open("other", b"", lambda: 0.0)


def exchange_seconds(
    name: str, weights: int, tensors: int, device: torch.device, fuser: Fuser | None
) -> float:
    """What one end pays to compose, settle and land a fragment of all the weights."""
    ends = [End(name, weights, tensors, device, fuser) for _ in range(2)]
    numbers = iter(range(1 << 30))

    def exchange() -> int:
        number = next(numbers)
        messages = [end.edge.compose(number, void=False) for end in ends]
        for half, _ in messages:
            half.number, half.next_size = number, 1 << 30
        for end, mine, theirs in zip(ends, messages, reversed(messages), strict=True):
            end.edge.settle(mine, theirs)
            end.replica.land()
        return len(messages[0][1])

    whole = CODECS[name].size(ends[0].replica.size, torch.float32)
    for _ in range(2):  # a fragment is agreed on, and the reference is seeded in shorter ones
        while exchange() != whole:
            pass
    took = seconds(exchange, device, max(1, min(10, (1 << 20) // weights))) / 2
    assert exchange() == whole, "a fragment was cut short"
    return took


def round_trip_seconds(name: str, weights: int, device: torch.device) -> float:
    """To encode values into bytes, and to decode those and add them to a vector."""
    codec, (values, total) = CODECS[name], torch.randn(2, weights, device=device)

    def round_trip() -> None:
        data = memoryview(b"".join(codec.encode(values, b"")))
        for low, piece in codec.decode_pieces(data, b"", values.dtype, device):
            total[low : low + piece.shape[0]].add_(piece)

    return seconds(round_trip, device, 3)


def bandwidth(device: torch.device) -> float:
    """Bytes a second, read and written, in a copy too large for any cache."""
    source, target = torch.ones(2, 1 << (27 if device.type == "cuda" else 24), device=device)
    return 2 * source.nbytes / seconds(lambda: target.copy_(source), device, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--codecs", nargs="+", choices=list(CODECS), default=list(CODECS))
    parser.add_argument("--weights", type=int, default=1 << 21, help="in the large fragment")
    parser.add_argument("--fused", action="store_true", help="compile the exchanges' kernels first")
    options = parser.parse_args()
    torch.set_num_threads(1)
    device, weights = torch.empty(0, device=options.device).device, options.weights
    rate, fuser = bandwidth(device), Fuser(device) if options.fused else None
    print(f"{device}: memory moves {rate / 1e9:.1f} GB/s; a fragment of {weights} weights\n")
    small = " | ".join(f"{count} in {tensors}, us" for count, tensors in SMALL)
    print(f"| Codec | Encode and apply, M/s | Exchange, M/s | Exchange / floor | {small} |")
    print("|---" * (4 + len(SMALL)) + "|")
    for name in options.codecs:
        if fuser and not isinstance(CODECS[name], Cast):
            fuser.prepare(name)
            fuser.wait()
            if fuser.failure:
                raise SystemExit(f"{name} could not be fused: {fuser.failure}")
        whole = exchange_seconds(name, weights, 8, device, fuser)
        # To encode, x and r are read; to apply, both are read and written. Ours is written, and both read.
        moved = (12 if CODECS[name].lossless else 24) * weights + 3 * CODECS[name].size(
            weights, torch.float32
        )
        floor = moved / rate
        cells = [weights / round_trip_seconds(name, weights, device) / 1e6, weights / whole / 1e6]
        costs = [exchange_seconds(name, *shape, device, fuser) * 1e6 for shape in SMALL]
        row = [name, *(f"{cell:.0f}" for cell in cells), f"{whole / floor:.1f}", *(f"{c:.0f}" for c in costs)]
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
