"""python -m peer.lab.simulator FIRST [COUNT]: run seeded fault schedules, or replay one with its log."""

import gc
import logging
import sys
from typing import Annotated

import torch
import typer

from peer.lab.simulator.ledger import Violation
from peer.lab.simulator.schedules import Simulation, Tally
from peer.text import log


def run_seed(seed: int, verbose: bool = False) -> Tally:
    try:
        return Simulation(seed, trace=print if verbose else lambda line: None).run()
    except Exception as error:
        raise Violation(f"{error!r}; replay with `python -m peer.lab.simulator {seed}`") from error


def main(
    first: Annotated[int, typer.Argument(min=0)], count: Annotated[int, typer.Argument(min=1)] = 1
) -> None:
    torch.set_num_threads(1)
    logging.basicConfig(stream=sys.stdout, format="        %(message)s")
    log.setLevel(logging.DEBUG if count == 1 else logging.CRITICAL)
    gc.freeze()  # or each collection walks all of torch
    tallies = []
    for seed in range(first, first + count):
        try:
            tallies.append(run_seed(seed, verbose=count == 1))
        except Violation as violation:
            if count == 1:
                raise
            print(violation, flush=True)
    sizes = [tally.peers for tally in tallies] or [0]
    totals = [
        f"{sum(getattr(t, name) for t in tallies)} {name}" for name in ("faults", "exchanges", "averages")
    ]
    print(
        f"{len(tallies)} of {count} schedules passed, on {min(sizes)} to {max(sizes)} peers "
        f"({sum(size > 10 for size in sizes)} on more than 10): {', '.join(totals)}"
    )
    raise typer.Exit(0 if len(tallies) == count else 1)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(main)
    app()
