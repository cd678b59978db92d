"""A trial in the terminal: a live table, the events as they happen, and the verdict."""

import contextlib
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from peer.lab.daemons import Daemon
from peer.lab.trial import Trial
from peer.tasks.task import Shard
from peer.text import byte_size, printable

PLAIN_TABLE_EVERY = 4.0  # seconds, where there is no terminal to redraw
COLOURS = {"killed": "red", "failed": "red", "frozen": "cyan", "training": "green", "done": "green"}


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that all is cleaned up
    folder = Path(tempfile.mkdtemp(prefix="peer-lab-"))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def live_view(trial: Trial, console: Console) -> Iterator[Callable[[], None]]:
    """Yields the function to call at each tick."""
    told, drawn_at = 0, 0.0

    def tick() -> None:
        nonlocal told, drawn_at
        for event in trial.timeline[told:]:
            line = f"{event.seconds:6.1f} s  step {event.step:<6} {printable(event.text)}"
            console.print(Text(line, style="bold red" if event.is_fault else "green"))
        told = len(trial.timeline)
        if time.monotonic() - drawn_at >= (0.15 if console.is_terminal else PLAIN_TABLE_EVERY):
            drawn_at = time.monotonic()
            if console.is_terminal:
                live.update(_picture(trial), refresh=True)
            elif trial.step:
                console.print(_table(trial))

    with Live(console=console, auto_refresh=False, transient=True) as live:
        yield tick
    console.print(Text(), _table(trial), Text())


def show_checks(report: dict[str, Any], console: Console, failures_only: bool = False) -> None:
    for check in report["checks"]:
        if not (failures_only and check["ok"]):
            mark = ("ok    ", "green") if check["ok"] else ("FAILED", "bold red")
            detail = f": {check['detail']}" if check["detail"] else ""
            console.print(Text.assemble(mark, " ", printable(check["claim"] + detail)))


def _picture(trial: Trial) -> RenderableType:
    return Group(Text(), _table(trial), Text(), ProgressBar(trial.scenario.steps, trial.step, width=70))


def _table(trial: Trial) -> Table:
    digits = trial.scenario.task == "digits"
    metric = "accuracy" if digits else "loss"
    figures = (Column(name, justify="right") for name in ("step", metric, "sent", "received"))
    table = Table("peer", "classes" if digits else "shard", Column("state", min_width=8), *figures, box=None)
    for daemon in trial.daemons:
        state, latest = _state(daemon), daemon.result() or daemon.status
        shard = (
            " ".join(map(str, Shard(daemon.index, len(trial.daemons)).classes(10)))
            if digits
            else daemon.index
        )
        cells = [str(shard), Text(state, style=COLOURS.get(state, "yellow"))]
        if latest:
            value = latest["metrics"].get(metric, latest["metrics"].get("train_loss"))
            shown = "" if value is None else f"{value:.1%}" if digits else f"{value:.4g}"
            cells += [
                str(latest["step"]),
                shown,
                byte_size(latest["bytes_sent"]),
                byte_size(latest["bytes_received"]),
            ]
        table.add_row(daemon.name, *cells, style="dim" if state in ("killed", "frozen") else None)  # type: ignore[arg-type]
    return table


def _state(daemon: Daemon) -> str:
    if daemon.killed or daemon.frozen:
        return "killed" if daemon.killed else "frozen"
    if daemon.process and not daemon.running:
        return "failed" if daemon.process.exitcode else "done"
    if not (daemon.status and daemon.status["own_steps"]):
        return "joining"
    return "slow" if daemon.slowness > 1 else "training"
