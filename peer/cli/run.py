"""`peer run`."""

import gc
import json
import secrets
from pathlib import Path
from typing import Annotated, Any

import typer

from peer.cli.flags import Json, with_settings
from peer.errors import UsageError
from peer.network.peer_file import read_peer_file
from peer.settings import load_settings, parse_duration
from peer.tasks.schedules import SCHEDULES
from peer.tasks.task import BUILT_IN, PRECISIONS, Options, Shard, task_name
from peer.text import describe_metrics, printable

Data = Annotated[Path | None, typer.Option(help="The task's data.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:1, mps.")]
LearningRate = Annotated[float | None, typer.Option(help="Learning rate. Default: the task's.")]
History = Annotated[Path | None, typer.Option(help="Append the metrics to this CSV file.")]
Size = Annotated[str | None, typer.Option(help="Of the model: tiny (the default), small, medium, large.")]
Skew = Annotated[float | None, typer.Option(help="The share of each class that one shard has, such as 0.8.")]
BatchSize = Annotated[int | None, typer.Option(help="On each peer. Default: the task's.")]
Precision = Annotated[str | None, typer.Option(help=f"{', '.join(PRECISIONS)}. Default: the task's.")]
Accumulate = Annotated[int, typer.Option(help="Batches to a step.")]
Schedule = Annotated[str | None, typer.Option(help=f"{', '.join(SCHEDULES)}. Default: the task's.")]


def duration(flag: str, text: str) -> float:
    try:
        return parse_duration(text)
    except UsageError as error:
        raise UsageError(f"{flag}: {error}") from None


@with_settings()
def run(
    task: Annotated[
        str,
        typer.Argument(help=f"{', '.join(BUILT_IN)}, or your own as file.py:function or module:function."),
    ],
    shard: Annotated[
        str, typer.Option(metavar="I/N", help="Train on part I (from 0) of N of the data.")
    ] = "0/1",
    data: Data = None,
    device: Device = "auto",
    size: Size = None,
    skew: Skew = None,
    batch_size: BatchSize = None,
    accumulate: Accumulate = 1,
    precision: Precision = None,
    schedule: Schedule = None,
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
    seed = secrets.randbits(31) if seed is None else seed
    options = Options(part, seed, device, lr, data, size, skew, batch_size, precision, accumulate, schedule)
    if skew is not None and part.count == 1:
        raise UsageError("--skew: it divides the data among shards, so give --shard too")
    padding = duration("--step-time", step_time)

    from peer.tasks.runner import run_task
    from peer.tasks.torchrun import launched_task, rank

    gc.freeze()  # or the collections at exit walk all of torch, which delays a stop by half a second
    with launched_task(task, options) as built:
        settings = load_settings(keywords, {**defaults, **built.settings})
        result = run_task(built, settings, part, padding, history)
        if rank():
            return
    if as_json:
        print(json.dumps(result))
    else:
        print(
            printable(
                f"step {result['step']}: {describe_metrics(result['metrics'])}; digest {result['digest']}"
            )
        )
