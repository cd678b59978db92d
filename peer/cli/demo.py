"""`peer demo`."""

import json
from typing import Annotated

import typer

from peer.cli.flags import Json


def demo(
    peers: Annotated[int, typer.Option(min=2, max=32, help="How many daemons to start.")] = 4,
    as_json: Json = False,
) -> None:
    """Watch real daemons on this machine learn digits while one is killed and comes back."""
    from rich.console import Console

    from peer.cli.live import live_view, scratch_folder, show_checks
    from peer.lab.demo import demo_scenario, run_demo
    from peer.lab.trial import Trial

    console = Console(stderr=True, highlight=False)
    console.print(
        f"[bold]{peers} peers learn handwritten digits, with no coordinator.[/]\n"
        "Each trains on a few classes and is tested on all ten. One will be killed.\n"
    )
    with scratch_folder() as folder:
        trial = Trial(demo_scenario(peers), folder, isolated=True)
        with live_view(trial, console) as tick:
            report = run_demo(trial, tick)
    show_checks(report, console, failures_only=True)
    if report["peers"]:
        digests = {result["digest"][:12] for result in report["peers"]}
        worst = min(result["metrics"]["accuracy"] for result in report["peers"])
        summary = console if as_json else Console(highlight=False)
        summary.print(
            "Accuracy on held-out digits\n"
            f"  [bold green]{worst:6.1%}[/]  each peer of the swarm (digest {', '.join(sorted(digests))})\n"
            f"  {report['baselines']['alone']['accuracy']:6.1%}  peer-0 alone\n"
            f"  {report['baselines']['central']['accuracy']:6.1%}  one model trained on all the data"
        )
    if as_json:
        print(json.dumps(report))
    raise typer.Exit(0 if report["ok"] else 1)
