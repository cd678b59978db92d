"""The systems by name, with their tuned settings, and the flags that both commands share."""

import argparse
import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.race.heat import Entrant, Stadium

LOCAL_LR = 3e-3  # the task's own rate suits DDP, and is too high for long stretches without averaging
ENTRANTS = {
    "peer": Entrant("ours", lr=4.5e-3),
    "streaming": Entrant(
        "ours",
        {
            "algorithm": "diloco",
            "local_steps": 40,
            "fragments": 8,
            "overlap": 3,
            "codec": "int4",
            "outer_lr": 1.0,
            "outer_momentum": 0.5,
        },
        LOCAL_LR,
    ),
    "ddp": Entrant("ddp"),
    "alone": Entrant("alone", lr=LOCAL_LR, peers=1),
    "diloco": Entrant("diloco", {"local_steps": 100, "outer_lr": 1.0, "outer_momentum": 0.5}, LOCAL_LR),
    "hivemind": Entrant(
        "hivemind",
        {
            "local_steps": 150,
            "delayed": False,
            "compression": "int8",
            "report_every": 10,
            "matchmaking_time": 3.0,
            "refresh": 2.0,
            "timeout": 20.0,
            "dht_timeout": 3.0,
            "expiration": 15.0,
        },
        LOCAL_LR,
    ),
    "torchft": Entrant(
        "torchft",
        {
            "local_steps": 60,
            "outer_lr": 1.0,
            "outer_momentum": 0.0,  # with momentum a restarted peer has twice as much to fetch
            "eight_bits": True,
            "join_timeout_ms": 500,
            "heartbeat_timeout_ms": 2000,
            "timeout": 8,
        },
        LOCAL_LR,
    ),
}
OWN_ENVIRONMENT = ("hivemind", "torchft")


def parse_entrant(text: str) -> Entrant:
    """A name, then any changes: `peer:codec=int1,local_steps=2,lr=4e-3`."""
    name, _, changes = text.partition(":")
    if name not in ENTRANTS:
        raise ValueError(f"unknown system {name!r}: choose from {', '.join(ENTRANTS)}")
    entrant = ENTRANTS[name]
    settings = {"lr": entrant.lr, **entrant.settings}
    for change in filter(None, changes.split(",")):
        key, _, value = change.partition("=")
        if not value or (name != "peer" and key not in settings):
            raise ValueError(f"{text}: {change!r} should be SETTING=VALUE, such as {', '.join(settings)}")
        settings[key] = value
        with suppress(ValueError):
            settings[key] = json.loads(value)
    return replace(entrant, lr=settings.pop("lr"), settings=settings)


def make_parser(description: str | None, systems: list[str], steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--systems", nargs="*", default=systems, metavar="NAME[:SETTING=VALUE,...]", help="who runs")
    add("--steps", type=int, default=steps, help="the token budget, in steps of four peers")
    add("--step-time", type=float, default=0.08, help="seconds that a step is padded to")
    add("--keep", type=Path, metavar="FOLDER", help="keep each run's logs and snapshots there")
    for system in OWN_ENVIRONMENT:
        add(f"--{system}-python", metavar="PATH", help=f"the Python of a venv that has {system}")
    return parser


def open_stadium(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Stadium:
    """Checks the shared flags and the machine."""
    if args.steps < 10 or not 0 < args.step_time < 60:
        parser.error("needs at least 10 steps, and a step time above 0 and under a minute")
    try:
        systems = {parse_entrant(text).system for text in args.systems}
    except ValueError as error:
        parser.error(str(error))
    pythons = {}
    for system in systems.intersection(OWN_ENVIRONMENT):
        if not (python := shutil.which(getattr(args, f"{system}_python") or "")):
            parser.error(f"--{system}-python must name a Python that has {system}: see benchmarks/README.md")
        pythons[system] = str(Path(python).absolute())
    if os.geteuid() != 0 or not all(map(shutil.which, ["ip", "tc", "unshare"])):
        parser.error("needs Linux, root and iproute2, to make network namespaces")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Unwinds, so that the namespaces go.
    torch.set_num_threads(1)
    return Stadium(lambda system: pythons.get(system, sys.executable), args.keep)
