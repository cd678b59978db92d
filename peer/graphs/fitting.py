"""The nearest mixing that works, for a run whose peers have changed."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from peer.errors import UsageError
from peer.graphs.building import build_mixing
from peer.graphs.connectivity import joining_edges
from peer.graphs.mixing import Mixing
from peer.graphs.topologies import edge_graph, is_power_of_two


def fitting_mixing(
    topology: str,
    n: int,
    *,
    weights: str = "metropolis",
    sequence: str | None = None,
    tau: int | None = None,
    epsilon: float | None = None,
    edges: Sequence[tuple[int, int]] | None = None,
    directed: bool = False,
    dtype: DTypeLike = np.float64,
    for_training: bool = False,
) -> Mixing:
    """What `build_mixing` gives if that fits, or else the nearest that does, with a name that says so."""
    n, notes, asked = max(int(n), 1), [], topology
    if topology == "file":
        edges = [(a, b) for a, b in edges or () if 0 <= a < n and 0 <= b < n]
        if added := joining_edges(edge_graph(n, edges, directed), directed):
            edges += added
            notes.append(f"{len(added)} edge{'s' * (len(added) > 1)} added to connect it")
    else:
        edges = None
    wanted = {"weights": weights, "sequence": sequence, "tau": tau, "epsilon": epsilon}
    needs_power_of_two = topology == "hypercube" or (topology, sequence) == ("one-peer-exponential", "exact")
    if needs_power_of_two and not is_power_of_two(n):
        topology = "exponential" if sequence is None else "finite-time"
        wanted |= {"sequence": None, "tau": None}
        notes.append(f"in place of {asked}")
    given: dict[str, Any] = {"edges": edges, "directed": directed, "dtype": dtype}
    for options, note in _retreats(wanted):
        with suppress(UsageError):
            mixing = build_mixing(topology, n, **options, **given, for_training=for_training)
            notes += [note] if note else []
            break
    else:
        mixing, notes = build_mixing("exponential", n), [f"in place of {asked}"]
    return Mixing(mixing.matrices, f"{mixing.name} ({'; '.join(notes)})") if notes else mixing


def _retreats(wanted: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Options that give up more and more, each with what it gives up."""
    yield wanted, ""
    sequence, tau, epsilon = wanted["sequence"], wanted["tau"], wanted["epsilon"]
    if tau is not None and sequence != "learned":
        yield {**wanted, "tau": None}, f"tau {tau} does not fit"
    if epsilon is not None:
        yield {**wanted, "epsilon": None}, f"epsilon {epsilon:g} does not fit"
    if sequence is None:
        yield {}, "the weights asked for do not fit"
        return
    note = f"the {sequence if sequence in ('exact', 'learned') else 'saved'} sequence does not fit"
    yield {"sequence": "learned", "tau": tau, "epsilon": epsilon}, note
    yield {"sequence": "learned", "tau": tau}, note
    yield {}, note
