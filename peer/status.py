"""The swarm as one peer sees it, ready for JSON."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from peer.graphs import Mixing, metropolis_weights
from peer.wire.peer_pb2 import Pulse, Record, Role

LARGEST_MEASURED_GRAPH = 256  # its spectrum is found on the event loop


def figures(pulse: Pulse) -> dict[str, Any]:
    return {
        "step": pulse.step,
        "own_steps": pulse.own_steps,
        "bytes_sent": pulse.bytes_sent,
        "bytes_received": pulse.bytes_received,
        "exchanges": pulse.exchanges,
        "disagreement": _finite(pulse.disagreement) if pulse.HasField("disagreement") else None,
        "metrics": finite(dict(sorted(pulse.metrics.items()))),
    }


def member_table(records: Mapping[int, Record], pulses: Mapping[int, Pulse]) -> list[dict[str, Any]]:
    return [
        {
            "name": record.name,
            "address": record.addresses[0] if record.addresses else None,
            "role": Role.Name(record.role).lower(),
            "links": sorted(records[other].name for other in record.links if other in records),
            **figures(pulses.get(record.id, Pulse())),
        }
        for record in sorted(records.values(), key=lambda record: record.name)
    ]


def neighbour_graph_gap(records: Mapping[int, Record]) -> float | None:
    """The spectral gap of the chosen links, with Metropolis weights."""
    if len(records) > LARGEST_MEASURED_GRAPH:
        return None
    chosen = np.array(
        [[peer in own for peer in records] for own in (set(r.chosen) for r in records.values())]
    )
    return round(Mixing((metropolis_weights(chosen | chosen.T),)).spectral_gap, 12)


def finite(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: _finite(value) for name, value in metrics.items()}


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
