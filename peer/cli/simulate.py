"""`peer simulate`."""

import contextlib
import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from peer.cli.flags import Json, with_settings
from peer.cli.run import (
    Accumulate,
    BatchSize,
    Data,
    Device,
    History,
    LearningRate,
    Precision,
    Schedule,
    Size,
    Skew,
    duration,
)
from peer.errors import UsageError
from peer.settings import load_settings
from peer.tasks.task import Options, Shard, build_task, task_name
from peer.text import byte_size, describe_metrics, log, printable

SETTINGS = (
    "steps", "total_steps", "algorithm", "topology", "mixing_weights", "sequence", "tau", "epsilon",
    "outer_lr", "outer_momentum", "fragments", "overlap", "grace",
    "peers_file", "codec", "local_steps", "max_local_steps", "max_bandwidth",
)  # fmt: skip
HISTORY_ROWS = 200


@with_settings(*SETTINGS)
def simulate(
    task: Annotated[
        str, typer.Argument(help="As for `peer run`; or `figures`, to redraw the published results.")
    ],
    nodes: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Default: 4, or the peer file's count.")
    ] = None,
    output: Annotated[Path, typer.Option("-o", "--output", help="The folder for figures.")] = Path("figures"),
    data: Data = None,
    device: Device = "cpu",
    size: Size = None,
    skew: Skew = None,
    batch_size: BatchSize = None,
    accumulate: Accumulate = 1,
    precision: Precision = None,
    schedule: Schedule = None,
    lr: LearningRate = None,
    seed: Annotated[int, typer.Option(min=0, max=2**62, help="Decides the whole run.")] = 0,
    step_time: Annotated[str, typer.Option(help="A step's length, in virtual time.")] = "10ms",
    latency: Annotated[str, typer.Option(help="One way, in virtual time.")] = "1ms",
    history: History = None,
    as_json: Json = False,
    **keywords: Any,
) -> None:
    """Train on virtual peers, with the daemon's own protocol and algorithms."""
    if task == "figures":
        from peer.lab.figures import draw_figures

        try:
            with _progress_bar() as advance:
                numbers = draw_figures(output, advance)
        except OSError as error:
            raise UsageError(f"--output: cannot write to {output}: {error.strerror}") from None
        print(json.dumps(numbers) if as_json else f"the figures are in {output}")
        return
    defaults = {"run": task_name(task)}
    settings = load_settings(keywords, defaults)
    options = Options(
        Shard(), seed, device, lr, data, size, skew, batch_size, precision, accumulate, schedule
    )
    times = duration("--step-time", step_time), duration("--latency", latency)
    if not times[0]:
        raise UsageError("--step-time: should be above zero")

    from peer.lab.simulator import training
    from peer.tasks.machine import check_device, choose_device
    from peer.tasks.runner import evaluate, history_writer
    from peer.training.choosing import choose

    listed = len(choose(settings).layout.entries)
    if listed and nodes not in (None, listed):
        raise UsageError(f"--nodes: {settings.peers_file} lists {listed} peers, not {nodes}")
    count, options = listed or nodes or 4, replace(options, device=choose_device(device))
    choice = choose(settings.model_copy(update={"min_peers": count}))
    tasks = [
        build_task(task, replace(options, shard=Shard(index, count), seed=seed + index))
        for index in range(count)
    ]
    check_device(device, tasks[0].model)
    settings = load_settings({**keywords, "min_peers": count}, {**defaults, **tasks[0].settings})
    if not (settings.steps or settings.total_steps):
        raise UsageError("steps: this task has no length of its own, so give --steps")
    log.setLevel("ERROR")  # each virtual peer would repeat each line
    with _progress_bar() as advance, history_writer(history) as record:
        recorded = -1

        def on_progress(now: float, trainers: Sequence[training.VirtualTrainer]) -> None:
            nonlocal recorded
            advance(done := statistics.fmean(trainer.share_done for trainer in trainers))
            if history and int(done * HISTORY_ROWS) > recorded:
                recorded, step = int(done * HISTORY_ROWS), int(trainers[0].trainee.progress.step)
                record(
                    {"seconds": round(now, 3), "step": step, **_means([evaluate(t.task) for t in trainers])}
                )

        report = training.simulate(tasks, settings, choice, *times, seed, on_progress)
    results = report["peers"]
    report["metrics"] = results[0]["metrics"]
    report["metrics_before_average"] = _means([result["metrics_before_average"] for result in results])
    sent = byte_size(statistics.fmean(result["bytes_sent"] for result in results))
    lines = [
        f"{count} peers, {report['virtual_seconds']:g} virtual seconds, {sent} sent a peer",
        f"mean before the final average: {describe_metrics(report['metrics_before_average'])}",
        f"after it: {describe_metrics(report['metrics'])}",
    ]
    print(json.dumps(report) if as_json else "\n".join(map(printable, lines)))


def _means(rows: list[dict[str, Any]]) -> dict[str, Any]:
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return {name: None if None in values else statistics.fmean(values) for name, values in columns.items()}


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[float], None]]:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True)) as progress:
        bar = progress.add_task("simulating", total=1.0)
        yield lambda done: progress.update(bar, completed=done)
        progress.update(bar, completed=1.0)
