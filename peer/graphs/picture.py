"""A drawing of a mixing's graph."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from peer.errors import UsageError
from peer.graphs.connectivity import cut_peers
from peer.graphs.mixing import Graph, Matrix, Mixing
from peer.graphs.topologies import grid_shape, named_graph

MOST_LABELS = 64
MOST_EDGES = 20_000  # more would only fill the circle


def draw(mixing: Mixing, path: str | Path, names: Sequence[str] | None = None) -> None:
    """Write an image, in the format of the path's suffix. Peers whose failure splits the graph are red."""
    from matplotlib.collections import LineCollection
    from matplotlib.figure import Figure

    n, links = mixing.size, mixing.links
    spots, cuts = _layout(links), cut_peers(links)
    figure = Figure(figsize=(7, 7), layout="constrained")
    axes = figure.subplots()
    two_way = np.argwhere(np.triu(links & links.T))
    shown = two_way[:: 1 + len(two_way) // MOST_EDGES]
    axes.add_collection(LineCollection(list(spots[shown]), colors="0.6", linewidths=min(1, 30 / n + 0.05)))
    receivers, senders = np.nonzero(links & ~links.T)
    if len(senders):
        arrows = 0.96 * (spots[receivers] - spots[senders])
        width = min(0.003, 0.1 / n)
        axes.quiver(
            *spots[senders].T, *arrows.T, color="0.5", angles="xy", scale_units="xy", scale=1, width=width
        )
    colours = ["tab:red" if k in cuts else "tab:blue" for k in range(n)]
    axes.scatter(spots[:, 0], spots[:, 1], s=min(120, 4000 / n), c=colours, zorder=2)
    if n <= MOST_LABELS:
        for name, (x, y) in zip(names or map(str, range(n)), spots, strict=True):
            axes.annotate(name, (x, y), (7, 7), textcoords="offset points", fontsize=9, parse_math=False)
    axes.set_title(f"{mixing.name}: spectral gap {mixing.spectral_gap:.3g}", parse_math=False)
    axes.set_aspect("equal")
    axes.margins(0.1)
    axes.set_axis_off()
    try:
        figure.savefig(path, dpi=120)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot write {path}: {error}") from None


def _layout(links: Graph) -> Matrix:
    n, (rows, columns) = len(links), grid_shape(len(links))
    places = np.arange(n)
    if rows > 1 and np.array_equal(links, named_graph("grid", n)):
        return np.column_stack([places % columns, -(places // columns)]).astype(np.float64)
    hub = n > 3 and np.array_equal(links, named_graph("star", n))
    angles = 2 * np.pi * places / (n - hub)
    spots = np.column_stack([np.sin(angles), np.cos(angles)])
    spots[0] *= not hub
    return spots
