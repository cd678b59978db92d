"""The gossip chapter's experiments: rounds of plain averaging, which is `Dsgd` with no gradient."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from peer import graphs
from peer.algorithms.dsgd import Dsgd
from peer.lab.figures.driver import iterates
from peer.lab.figures.progress import Progress, counted

TOLERANCE = 1e-6


def table(progress: Progress) -> list[dict[str, Any]]:
    topologies = ("ring", "exponential", "complete", "finite-time")
    return [_gossip(topology, 12) for topology in counted(topologies, progress)]


def ring_sweep(progress: Progress, sizes: Sequence[int] = (8, 16, 32, 64)) -> list[dict[str, Any]]:
    rows = (_gossip("ring", n) for n in counted(sizes, progress))
    return [{key: row[key] for key in ("peers", "gap", "rounds")} for row in rows]


def _gossip(topology: str, n: int) -> dict[str, Any]:
    mixing = graphs.build_mixing(topology, n)  # which refuses any that would never agree
    start = np.random.default_rng(7).standard_normal((n, 5))
    errors = []
    for rows in iterates(Dsgd, mixing, np.zeros_like, start, mu=0.0):
        errors.append(float(np.linalg.norm(rows - start.mean(axis=0), axis=1).max()))
        if errors[-1] < TOLERANCE:
            break
    rounds = len(errors) - 1
    return {
        "topology": topology,
        "peers": n,
        "gap": mixing.spectral_gap,
        "rounds": rounds,
        "models_sent": graphs.gossip_cost(mixing, rounds, 1, graphs.Network(0, 1)).models,
        "errors": errors,
    }
