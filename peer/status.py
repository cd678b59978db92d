"""The swarm as one peer sees it, ready for JSON."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from peer.graphs import Mixing, metropolis_weights
from peer.protocol.heartbeats import TICKS_A_SECOND
from peer.wire.peer_pb2 import Pulse, Record, Role

LARGEST_MEASURED_GRAPH = 256  # its spectrum is found on the event loop


def figures(pulse: Pulse) -> dict[str, Any]:
    return {
        "uptime": pulse.beat / TICKS_A_SECOND if pulse.beat else None,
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
            "id": _hex(record.id),
            "address": record.addresses[0] if record.addresses else None,
            "role": Role.Name(record.role).lower(),
            "links": sorted(records[other].name for other in record.links if other in records),
            "link_figures": _link_figures(record, pulses.get(record.id, Pulse()), records),
            **figures(pulses.get(record.id, Pulse())),
        }
        for record in sorted(records.values(), key=lambda record: record.name)
    ]


def member_ids(peers: Iterable[int]) -> list[str]:
    return [_hex(peer) for peer in sorted(peers)]


def neighbour_graph_gap(records: Mapping[int, Record]) -> float | None:
    """The spectral gap of the chosen links, with Metropolis weights."""
    if len(records) > LARGEST_MEASURED_GRAPH:
        return None
    return _gap(tuple((peer, frozenset(record.chosen)) for peer, record in records.items()))


@lru_cache(maxsize=8)  # a dashboard asks every second, and the graph seldom changes
def _gap(choices: tuple[tuple[int, frozenset[int]], ...]) -> float:
    chosen = np.array([[peer in own for peer, _ in choices] for _, own in choices])
    return round(Mixing((metropolis_weights(chosen | chosen.T),)).spectral_gap, 12)


def _link_figures(record: Record, pulse: Pulse, records: Mapping[int, Record]) -> dict[str, dict[str, Any]]:
    live = set(record.links)  # the record is newer than the pulse
    return {
        records[link.remote].name: {
            "bytes_sent": link.bytes_sent,
            "bytes_received": link.bytes_received,
            "round_trip": round(link.round_trip, 6) if 0 < link.round_trip < math.inf else None,
        }
        for link in pulse.links
        if link.remote in live and link.remote in records
    }


def _hex(peer: int) -> str:
    """JavaScript and jq would round a 64-bit number."""
    return f"{peer:016x}"


def finite(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: _finite(value) for name, value in metrics.items()}


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
