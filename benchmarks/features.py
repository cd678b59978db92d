"""What each feature costs, on a small and a large model, with two peers of one thread each."""

import multiprocessing
import secrets
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import nn

import peer
from peer.lab.daemons import free_ports

SECONDS = 5.0
WIDTHS = (256, 2048)  # 0.4M and 25M weights


def timed(function: Callable[[], object], repeats: int = 1) -> float:
    def once() -> float:
        started = time.perf_counter()
        function()
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(repeats))


def train(place: int, settings: dict[str, Any], width: int) -> str:
    torch.set_num_threads(1)
    torch.manual_seed(place)
    model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(width, width), nn.GELU())))
    optimizer, batch = torch.optim.AdamW(model.parameters(), 1e-4), torch.randn(128, width)

    def rate() -> float:
        steps, started = 0, time.perf_counter()
        while time.perf_counter() - started < SECONDS:
            optimizer.zero_grad()
            (model(batch) - batch).square().mean().backward()
            optimizer.step()
            steps += 1
        return steps / (time.perf_counter() - started)

    before = rate()
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        swarm = peer.join(model, optimizer, state_dir=folder, min_peers=2, **settings)
        joined, joined_rate, status = time.perf_counter() - started, rate(), swarm.status()
        ending = timed(swarm.finish)
    plain = (before + rate()) / 2
    size = sum(weight.numel() for weight in model.parameters())
    return (
        f"{size / 1e6:.1f}M weights: join {joined:.2f} s; {joined_rate / plain:.0%} of the plain step rate, "
        f"with {status['exchanges'] / status['own_steps']:.2f} exchanges a step; "
        f"final average and checkpoint {ending:.2f} s"
    )


def mix(place: int, settings: dict[str, Any], count: int) -> str:
    torch.set_num_threads(1)
    tensor = torch.randn(count)
    with peer.Node(**settings) as node:
        node.wait_for(2, timeout=60)
        seconds = timed(lambda: node.neighbor_average(tensor), 7)
    return f"neighbor_average of {4e-6 * count:g} MB: {1000 * seconds:.1f} ms"


def main() -> None:
    torch.set_num_threads(1)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["peer.lab.inside"])
    for function, size in [*((train, width) for width in WIDTHS), (mix, 250), (mix, 25_000_000)]:
        places = [f"127.0.0.1:{port}" for port in free_ports(2)]
        shared = {"run": "features", "peers": places, "mdns": False, "secret": secrets.token_hex(32)}
        with ProcessPoolExecutor(2, context) as pool:
            runs = [pool.submit(function, at, {**shared, "listen": places[at]}, size) for at in range(2)]
            print(runs[0].result(), flush=True)


if __name__ == "__main__":
    main()
