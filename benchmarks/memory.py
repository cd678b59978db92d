"""Memory, on Linux: `model` checks a peer's extra memory; `average` and `join` move a tensor over 2 GiB."""

import argparse
import contextlib
import multiprocessing
import re
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import peer
from peer.lab.daemons import free_ports

PATIENCE = 900
LARGE = (1 << 29) + (1 << 22) + 5  # float32 values
PATTERN = 8_388_593  # a prime, so no piece that lands in the wrong place can pass
NEIGHBOURS = 2
UPDATE_EVERY = 100  # the steps between have no gradient, so that the time goes to gossip

Start = Callable[..., Connection]


def take_peak() -> int:
    """The most resident memory since the last call, in bytes."""
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    Path("/proc/self/clear_refs").write_text("5")
    return int(kilobytes) * 1024


def answer(pipe: Connection) -> Any:
    if not pipe.poll(PATIENCE):
        raise SystemExit(f"a peer said nothing for {PATIENCE} s")
    return pipe.recv()


def ask(pipes: list[Connection], question: str) -> list[Any]:
    for pipe in pipes:
        pipe.send(question)
    return [answer(pipe) for pipe in pipes]


@contextlib.contextmanager
def processes() -> Iterator[Start]:
    """Yields a function that starts `work(pipe, settings, ...)`. Later peers dial the first."""
    context, started, secret = multiprocessing.get_context("spawn"), [], secrets.token_hex(16)
    addresses = [f"127.0.0.1:{port}" for port in free_ports(3)]

    def start(work: Callable[..., None], *arguments: object, **more: object) -> Connection:
        settings = {"run": "memory", "secret": secret, "mdns": False, "listen": addresses[len(started)]}
        ours, theirs = context.Pipe()
        settings |= {"peers": addresses[: min(len(started), 1)], **more}
        started.append(context.Process(target=work, args=(theirs, settings, *arguments)))
        with theirs:
            started[-1].start()
        return ours

    try:
        yield start
    finally:
        for process in started:
            process.kill()
            process.join()


def train(pipe: Connection, settings: dict[str, Any], weights: int, joins: bool) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    # Half is in one channels-last tensor, which cannot be flattened without a copy.
    big = torch.empty(weights // 2 // 4096, 256, 4, 4, memory_format=torch.channels_last)
    model = nn.ParameterList([big, *(torch.empty(weights // 100) for _ in range(50))])
    for weight in model:
        weight.data.uniform_(-1, 1)
    gradients = [torch.full_like(weight, 1e-3) for weight in model]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    swarm = peer.join(model, optimizer, **settings, codec="int8", max_local_steps=1) if joins else None
    for step in range(1 << 30):
        for weight, gradient in zip(model, gradients, strict=True):
            weight.grad = gradient if step % UPDATE_EVERY < 2 else None
        optimizer.step()
        if step > 2 and pipe.poll(0.02):
            question = pipe.recv()
            if swarm and question == "finish":
                swarm.finish()
            pipe.send(swarm.status()["bytes_sent"] if swarm and question == "sent" else take_peak())
            if question == "finish":
                return


def check_model(weights: int) -> bool:
    def fill_references(pipes: list[Connection], neighbours: int) -> None:
        before = ask(pipes, "sent")
        # A byte a weight on each edge, and a good deal more because edges do not take equal turns.
        while min(now - then for now, then in zip(ask(pipes, "sent"), before, strict=True)) < (
            1.3 * neighbours * weights
        ):
            time.sleep(1)

    with processes() as start:
        (alone,) = ask([start(train, weights, False)], "finish")
    with tempfile.TemporaryDirectory() as folder, processes() as start:
        old = [
            start(train, weights, True),
            start(train, weights, True, state_dir=folder, checkpoint_every="1h"),
        ]
        fill_references(old, 1)
        ask(old, "peak")
        new = start(train, weights, True)
        (joiner,), donor = ask([new], "peak"), max(ask(old, "peak"))
        fill_references([*old, new], NEIGHBOURS)
        ask([*old, new], "peak")
        fill_references([*old, new], 0.2)
        steady = max(ask([*old, new], "peak"))
        first, saving, third = ask([*old, new], "finish")
    snapshot = 2  # weights and momentum
    rows = [
        ("Steady", steady, 0),
        ("Donor", donor, snapshot),
        ("Joiner", joiner, snapshot),
        ("Final average", max(first, third), 0),
        ("Final average and checkpoint", saving, snapshot),
    ]
    print(f"{weights} weights and {NEIGHBOURS} neighbours; without `join` the peak is {alone / 1e6:.0f} MB\n")
    print("| Peer | Extra MB | Float32 copies | Bound |\n|---|---|---|---|")
    for name, peak, more in rows:
        extra = peak - alone
        print(f"| {name} | {extra / 1e6:.0f} | {extra / 4 / weights:.2f} | {NEIGHBOURS + 2 + more} |")
    return all(peak - alone <= 4 * weights * (NEIGHBOURS + 2 + more) for _, peak, more in rows)


def patterned(tensor: Tensor, offset: float) -> Iterator[tuple[Tensor, Tensor]]:
    """Each part of the tensor, and the values that it should have."""
    pattern = torch.arange(PATTERN, dtype=torch.float32)
    for turn, part in enumerate(tensor.detach().split(PATTERN)):
        yield part, (pattern[: len(part)] + (turn + offset)) / (1 << 23)


def large_tensor(offset: float) -> Tensor:
    torch.set_num_threads(1)
    tensor = torch.empty(LARGE)
    for part, values in patterned(tensor, offset):
        part.copy_(values)
    return tensor


def report(pipe: Connection, tensor: Tensor, offset: float, started: float) -> None:
    seconds = time.monotonic() - started
    pipe.send((all(torch.equal(*pair) for pair in patterned(tensor, offset)), seconds, take_peak()))


def average_large(pipe: Connection, settings: dict[str, Any], offset: float) -> None:
    tensor = large_tensor(offset)
    with peer.Node(**settings) as node:
        node.wait_for(2, timeout=PATIENCE)
        started = time.monotonic()
        node.average(tensor)
        report(pipe, tensor, -99, started)
        pipe.recv()


def join_large(pipe: Connection, settings: dict[str, Any], offset: float) -> None:
    model = nn.ParameterList([large_tensor(offset)])
    optimizer, started = torch.optim.SGD(model.parameters()), time.monotonic()
    # Lossless, so that no reference adds to the memory that this needs.
    with peer.join(model, optimizer, **settings, codec="none"):
        optimizer.step()
        report(pipe, model[0], -100, started)
        while not pipe.poll(0.5):
            optimizer.step()


def check_large(call: str) -> bool:
    with processes() as start:
        if call == "average":
            pipes = [start(average_large, offset) for offset in (-100, -98)]
        else:
            donor = start(join_large, -100)
            answer(donor)
            pipes = [start(join_large, -200)]
        right, seconds, peaks = zip(*map(answer, pipes), strict=True)
    print(
        f"{call} of {4 * LARGE / 2**30:.2f} GiB: the values are {'right' if all(right) else 'WRONG'} "
        f"after {max(seconds):.0f} s, with a peak of {max(peaks) / 2**30:.1f} GiB"
    )
    return all(right)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["model", "average", "join"])
    parser.add_argument("--weights", type=int, default=100_000_000, help="of the model")
    options = parser.parse_args()
    passed = check_model(options.weights) if options.check == "model" else check_large(options.check)
    raise SystemExit(0 if passed else 1)


if __name__ == "__main__":
    main()
