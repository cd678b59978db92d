"""What a death or a freeze costs the others, in a `peer.join` loop on the defaults."""

import itertools
import multiprocessing
import os
import secrets
import signal
import statistics
import time
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import nn

import peer
from peer.lab.daemons import free_ports

PEERS = 4
STEP_TIME = 0.01
WATCH_SECONDS = 7.0


def train(pipe: Connection, seed: int, settings: dict[str, Any]) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters())
    called = time.monotonic()
    with peer.join(model, optimizer, run="stalls", mdns=False, **settings) as swarm:
        pipe.send((time.monotonic() - called, swarm.step))
        steps = []
        while not pipe.poll() and len(steps) < 10_000:
            optimizer.zero_grad()
            model(torch.randn(32, 64)).square().mean().backward()
            optimizer.step()
            time.sleep(STEP_TIME)
            steps.append((time.monotonic(), len(swarm.members)))
        pipe.send(steps)


def trial(victim: int, number: signal.Signals) -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["peer.lab.inside"])
    places, secret = [f"127.0.0.1:{port}" for port in free_ports(PEERS)], secrets.token_hex(32)
    processes, pipes, joins = [], [], []
    try:
        for index, place in enumerate(places):
            ours, theirs = context.Pipe()
            settings = {"listen": place, "peers": places[:1] if index else [], "secret": secret}
            processes.append(context.Process(target=train, args=(theirs, index, settings)))
            processes[-1].start()
            pipes.append(ours)
            joins.append(ours.recv())
            time.sleep(1.0)
        struck = time.monotonic()
        os.kill(processes[victim].pid, number)
        time.sleep(WATCH_SECONDS)
        survivors = [pipe for index, pipe in enumerate(pipes) if index != victim]
        for pipe in survivors:
            pipe.send("end")
        logs = [[step for step in pipe.recv() if step[0] > struck - 0.1] for pipe in survivors]
    finally:
        for process in processes:
            process.kill()
    gaps = [after[0] - before[0] for log in logs for before, after in itertools.pairwise(log)]
    noticed = max(next(at for at, members in log if members < PEERS) for log in logs) - struck
    assert all(step > 0 for _, step in joins[1:]), "a joiner did not get the run's state"
    print(
        f"{number.name} peer {victim}: longest step +{1000 * (max(gaps) - statistics.median(gaps)):.0f} ms, "
        f"out of members after {noticed:.2f} s; "
        f"slowest join {max(seconds for seconds, _ in joins[1:]):.2f} s",
        flush=True,
    )


if __name__ == "__main__":
    for number in (signal.SIGKILL, signal.SIGSTOP):
        for victim in range(PEERS):
            trial(victim, number)
