"""What each feature costs, on a small and a large model, with two peers of one thread each."""

import argparse
import multiprocessing
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import nn

import peer
from peer.lab.daemons import free_ports

SECONDS = 5.0
FEWEST_STEPS = 30  # a whole round of `diloco`
WIDTHS = (256, 2048)  # 0.4M and 25M weights
ALGORITHMS = ["gossip", "diloco", "decoupled-momentum", "dsgd", "tracking", "push-sum"]
Settings = dict[str, Any]


def timed(function: Callable[[], object], repeats: int = 1) -> float:
    def once() -> float:
        started = time.perf_counter()
        function()
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(repeats))


def command(*words: str, secret: str = "", repeats: int = 3) -> float:
    line, environment = [sys.executable, "-m", "peer", *words], os.environ | {"PEER_SECRET": secret}
    return timed(lambda: subprocess.run(line, env=environment, check=True, capture_output=True), repeats)


def make_loop(width: int) -> tuple[nn.Module, torch.optim.Optimizer, Callable[[], None]]:
    model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(width, width), nn.GELU())))
    optimizer, batch = torch.optim.AdamW(model.parameters(), 1e-4), torch.randn(128, width)

    def step() -> None:
        optimizer.zero_grad()
        (model(batch) - batch).square().mean().backward()
        optimizer.step()

    return model, optimizer, step


def step_seconds(step: Callable[[], None]) -> float:
    steps, started = 0, time.perf_counter()
    while time.perf_counter() - started < SECONDS or steps < FEWEST_STEPS:
        step()
        steps += 1
    return (time.perf_counter() - started) / steps


def size_of(model: nn.Module) -> str:
    return f"{sum(weight.numel() for weight in model.parameters()) / 1e6:.1f}M weights"


def train(algorithm: str, width: int, place: int, settings: Settings) -> str:
    model, optimizer, step = make_loop(width)
    before = step_seconds(step)
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        swarm = peer.join(model, optimizer, algorithm=algorithm, state_dir=folder, min_peers=2, **settings)
        joined, seconds, status = time.perf_counter() - started, step_seconds(step), swarm.status()
        ending = timed(swarm.finish)
    plain = (before + step_seconds(step)) / 2
    return (
        f"{algorithm}, {size_of(model)}: join {joined:.2f} s; {plain / seconds:.0%} of the plain rate of "
        f"{1000 * plain:.1f} ms a step, {status['exchanges'] / status['own_steps']:.2f} exchanges a step; "
        f"final average and checkpoint {ending:.2f} s"
    )


def look(width: int, place: int, settings: Settings) -> str:
    """The commands that a user runs beside a swarm."""
    model, optimizer, step = make_loop(width)
    run, seconds = partial(command, secret=settings["secret"]), {}
    with tempfile.TemporaryDirectory() as folder:
        output = f"--output={folder}/model.safetensors"
        with peer.join(model, optimizer, state_dir=f"{folder}/state", min_peers=2, **settings) as swarm:
            step()
            if place == 0:
                seconds["status"] = run("status", swarm.address)
                seconds["export from a live peer"] = run("export", swarm.address, output)
        if place == 0:
            seconds["export from its folder"] = run("export", f"{folder}/state", output)
    return f"{size_of(model)}: " + "; ".join(f"{name} {value:.2f} s" for name, value in seconds.items())


def mix(count: int, place: int, settings: Settings) -> str:
    tensor = torch.randn(count)
    with peer.Node(**settings) as node:
        node.wait_for(2, timeout=60)
        seconds = timed(lambda: node.neighbor_average(tensor), 7)
    return f"neighbor_average of {4e-6 * count:g} MB: {1000 * seconds:.1f} ms"


def as_peer(work: Callable[[int, Settings], str], place: int, settings: Settings) -> str:
    torch.set_num_threads(1)
    torch.manual_seed(place)
    return work(place, {**settings, "listen": settings["peers"][place]})


def in_pair(work: Callable[[int, Settings], str]) -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["peer.lab.inside"])
    places = [f"127.0.0.1:{port}" for port in free_ports(2)]
    shared = {"run": "features", "peers": places, "mdns": False, "secret": secrets.token_hex(32)}
    with ProcessPoolExecutor(2, context) as pool:
        runs = [pool.submit(as_peer, work, place, shared) for place in range(2)]
        print(*[run.result() for run in runs][:1], flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", default=ALGORITHMS, help="by default, all")
    algorithms = parser.parse_args().algorithms
    for algorithm in algorithms:
        for width in WIDTHS:
            in_pair(partial(train, algorithm, width))
    for work in (*(partial(look, width) for width in WIDTHS), partial(mix, 250), partial(mix, 25_000_000)):
        in_pair(work)
    print(f"--help: {command('--help'):.2f} s")
    for algorithm in algorithms:
        for nodes in (4, 64):
            flags = f"--algorithm={algorithm}", f"--nodes={nodes}", "--steps=100"
            seconds = command("simulate", "digits", *flags, repeats=1)
            print(f"simulate digits, {algorithm}, 100 steps of {nodes} peers: {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
