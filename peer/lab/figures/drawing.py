"""Each figure is an experiment, which gives plain numbers, and a picture of those numbers."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from peer.errors import UsageError
from peer.lab.figures import chapter, paper, pictures
from peer.lab.figures.progress import Progress, part

# With each figure's share of the running time, in percent.
FIGURES: dict[str, tuple[int, Callable[[Progress], Any], Callable[[Any], Figure]]] = {
    "gossip-table": (2, chapter.table, pictures.table),
    "ring-sweep": (7, chapter.ring_sweep, pictures.ring_sweep),
    "figure-2": (65, paper.steady_errors, pictures.steady_errors),
    "figure-3": (2, paper.consensus_errors, pictures.consensus_errors),
    "figure-4": (24, paper.tuned_runs, pictures.tuned_runs),
}


def draw_figures(folder: Path, on_progress: Callable[[float], None]) -> dict[str, Any]:
    """Write NAME.png for each figure, and return the plotted numbers by NAME."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    numbers, done = {}, 0
    for name, (share, measure, draw) in FIGURES.items():
        numbers[name] = measure(part(on_progress, done, share, 100))
        figure = draw(numbers[name])
        with _writing(path := folder / f"{name}.png"):
            figure.savefig(path, dpi=90)
        done += share
        on_progress(done / 100)
    return numbers


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
