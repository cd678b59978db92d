"""`peer run`."""

import json
import math
import secrets
from pathlib import Path
from typing import Annotated, Any

import typer

from peer.cli.flags import Json, with_settings
from peer.errors import UsageError
from peer.network.peer_file import read_peer_file
from peer.settings import load_settings, parse_duration
from peer.tasks.task import Options, Shard, build_task, task_name
from peer.text import describe_metrics, printable

Data = Annotated[Path | None, typer.Option(help="The task's data.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:1, mps.")]
LearningRate = Annotated[float | None, typer.Option(help="Learning rate. Default: the task's.")]
History = Annotated[Path | None, typer.Option(help="Append the metrics to this CSV file.")]


def check_rate(lr: float | None) -> None:
    if lr is not None and not 0 <= lr < math.inf:
        raise UsageError(f"--lr: should be a finite number, zero or more, not {lr}")


def duration(flag: str, text: str) -> float:
    try:
        return parse_duration(text)
    except UsageError as error:
        raise UsageError(f"{flag}: {error}") from None


@with_settings()
def run(
    task: Annotated[
        str,
        typer.Argument(
            help="digits, logistic, logistic-exact, or your own as file.py:function or module:function."
        ),
    ],
    shard: Annotated[
        str, typer.Option(metavar="I/N", help="Train on part I (from 0) of N of the data.")
    ] = "0/1",
    data: Data = None,
    device: Device = "auto",
    lr: LearningRate = None,
    seed: Annotated[
        int | None,
        typer.Option(min=0, max=2**63 - 1, help="Seeds the weights and the batches. Default: random."),
    ] = None,
    step_time: Annotated[str, typer.Option(help="Pad each step to this long, such as 10ms.")] = "0",
    history: History = None,
    as_json: Json = False,
    **keywords: Any,
) -> None:
    """Train a task as one peer of a swarm."""
    # Bad input is refused before torch takes its seconds to load.
    part = Shard.parse(shard)
    defaults = {"run": task_name(task), "min_peers": part.count if part.count > 1 else None}
    if peers_file := load_settings(keywords, defaults).peers_file:
        read_peer_file(peers_file)
    check_rate(lr)
    padding = duration("--step-time", step_time)

    from peer.tasks.runner import choose_device, run_task

    options = Options(part, secrets.randbits(31) if seed is None else seed, choose_device(device), lr, data)
    built = build_task(task, options)
    result = run_task(built, load_settings(keywords, {**defaults, **built.settings}), part, padding, history)
    if as_json:
        print(json.dumps(result))
    else:
        print(
            printable(
                f"step {result['step']}: {describe_metrics(result['metrics'])}; digest {result['digest']}"
            )
        )
