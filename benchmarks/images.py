"""Fashion-MNIST on four `peer run images` daemons, against one model trained on as many samples.

    python benchmarks/images.py [--steps N] [--seeds K] [--only single|uniform|skewed] [flags of peer run]

The single model is the best of a grid: the peers' batch for four times the steps, and four times the batch
for the same steps (which is what DDP computes), each at several learning rates. The peers use the defaults.
"""

import argparse
import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
from typing import Any

import torch

from peer.lab.daemons import free_ports
from peer.tasks.images import BATCH, LR
from peer.tasks.runner import train_alone
from peer.tasks.task import Options, build_task

PEERS = 4
GRID = ((BATCH, LR / 2), (BATCH, LR), (PEERS * BATCH, LR), (PEERS * BATCH, 2 * LR))
SWARMS = {"uniform": ([], 1.0), "skewed": (["--skew", "0.8"], 3.0)}  # flags; points that it may lose


def single(samples: int, seed: int) -> float:
    def accuracy(batch: int, lr: float) -> float:
        task = build_task("images", Options(seed=seed, batch_size=batch, lr=lr))
        percent = 100 * train_alone(task, samples // batch)["accuracy"]
        print(
            f"single, seed {seed}, batch {batch}, lr {lr:g}: {percent:.2f}% on {samples} samples", flush=True
        )
        return percent

    return max(accuracy(batch, lr) for batch, lr in GRID)


def run_daemons(flags: list[str]) -> list[dict[str, Any]]:
    places = [f"127.0.0.1:{port}" for port in free_ports(PEERS)]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PEER_")}
    environment["PEER_SECRET"] = secrets.token_hex(32)
    command = [
        sys.executable,
        "-m",
        "peer",
        "run",
        "images",
        "--json",
        "--no-mdns",
        "--device",
        "cpu",
        *flags,
    ]
    daemons = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for index, place in enumerate(places):
                own = ["--shard", f"{index}/{PEERS}", "--listen", place, "--state-dir", f"state-{index}"]
                line = [*command, *own, "--peers", ",".join(places)]
                daemons.append(subprocess.Popen(line, cwd=folder, env=environment, stdout=subprocess.PIPE))
            outputs = [daemon.communicate()[0] for daemon in daemons]
        finally:
            for daemon in daemons:
                daemon.kill()
                daemon.wait()
    if any(daemon.returncode for daemon in daemons):
        sys.exit("a daemon failed")
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def swarm(name: str, steps: int, seed: int, flags: list[str]) -> float:
    results = run_daemons(["--steps", str(steps), "--seed", str(seed), *SWARMS[name][0], *flags])
    if len({result["digest"] for result in results}) > 1:
        sys.exit("the peers ended with different models")
    percent: float = 100 * results[0]["metrics"]["accuracy"]
    samples = BATCH * sum(result["own_steps"] for result in results)
    sent = statistics.fmean(result["bytes_sent"] for result in results) / 1e6
    print(f"{name}, seed {seed}: {percent:.2f}% on {samples} samples, {sent:.0f} MB sent a peer", flush=True)
    return percent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--steps", type=int, default=2000, help="on each peer")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", choices=["single", *SWARMS])
    arguments, flags = parser.parse_known_args()
    torch.set_num_threads(1)
    steps, means = arguments.steps, {}
    for name in [arguments.only] if arguments.only else ["single", *SWARMS]:
        means[name] = statistics.fmean(
            single(PEERS * BATCH * steps, seed) if name == "single" else swarm(name, steps, seed, flags)
            for seed in range(arguments.seeds)
        )
    if not arguments.only:
        losses = {name: means["single"] - means[name] for name in SWARMS}
        for name, (_, allowed) in SWARMS.items():
            print(f"{name}: {losses[name]:.2f} points behind the best single model, of {allowed:g} allowed")
        sys.exit(any(losses[name] > allowed for name, (_, allowed) in SWARMS.items()))


if __name__ == "__main__":
    main()
