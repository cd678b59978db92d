"""`peer chaos`."""

import json
import shutil
from pathlib import Path
from typing import Annotated

import typer

from peer.cli.flags import Json
from peer.cli.run import duration
from peer.errors import UsageError
from peer.lab.scenario import MIXED, MOST_PEERS, Scenario, parse_scenario, random_faults
from peer.settings import read_file
from peer.tasks.task import task_name


def chaos(
    scenario: Annotated[Path | None, typer.Argument(help="A scenario file. Default: a mixed one.")] = None,
    seed: Annotated[
        int | None,
        typer.Option(min=0, max=2**62, help="Seeds the peers; with no file, also a random schedule."),
    ] = None,
    task: Annotated[str | None, typer.Option(help="As for `peer run`. Default: digits.")] = None,
    peers: Annotated[int | None, typer.Option(min=2, max=MOST_PEERS)] = None,
    steps: Annotated[int | None, typer.Option(min=1)] = None,
    step_time: Annotated[str | None, typer.Option(help="Pad each step to this long. Default: 12ms.")] = None,
    algorithm: Annotated[str | None, typer.Option(help="As for `peer run`.")] = None,
    plot: Annotated[Path, typer.Option(help="Where to draw the loss and the faults.")] = Path(
        "peer-chaos.png"
    ),
    logs: Annotated[Path | None, typer.Option(help="Keep the peers' logs in this folder.")] = None,
    as_json: Json = False,
) -> None:
    """Put real daemons on this machine through a schedule of faults, then give a verdict."""
    if scenario is not None:
        text = read_file(scenario, "scenario")
    elif seed is None and (peers or 4) >= 4:
        text = MIXED
    else:
        text = random_faults(seed or 0, peers or Scenario.peers)
    if scenario is None and task in (None, "digits"):
        text = "expect accuracy >= 0.95\n" + text
    padding = None if step_time is None else duration("--step-time", step_time)
    plan = parse_scenario(text, str(scenario), task=task, peers=peers, steps=steps, step_time=padding)
    plan.flags += [f"--algorithm={algorithm}"] if algorithm else []
    task_name(plan.task)
    if not plot.parent.is_dir():
        raise UsageError(f"--plot: the folder {plot.parent} does not exist")

    from rich.console import Console

    from peer.cli.live import live_view, scratch_folder, show_checks
    from peer.lab.plot import plot_trial
    from peer.lab.trial import Trial
    from peer.lab.verdict import report

    console = Console(stderr=True, highlight=False, markup=False)
    console.print(
        f"{plan.peers} peers, {plan.steps} steps" + (f", under:\n{text}" if scenario is None else "")
    )
    with scratch_folder() as folder:
        trial = Trial(plan, folder, seed or 0)
        with live_view(trial, console) as tick:
            trial.run(tick)
        outcome = report(trial)
        if logs := logs or (None if outcome["ok"] else plot.with_name(f"{plot.stem}-logs")):
            logs.mkdir(parents=True, exist_ok=True)
            for file in folder.glob("*.log"):
                shutil.copy(file, logs)
    show_checks(outcome, console)
    plot_trial(trial, plot)
    verdict = f"{'passed' if outcome['ok'] else 'FAILED'}; plot in {plot}" + (
        f", logs in {logs}" if logs else ""
    )
    print(json.dumps({**outcome, "plot": str(plot)}) if as_json else verdict)
    raise typer.Exit(0 if outcome["ok"] else 1)
