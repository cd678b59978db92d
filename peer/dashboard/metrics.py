"""A status in Prometheus's text format. Users' names appear only as label values."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from peer.text import printable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# The status's key, the metric's name and its help. A name that ends in _total is a counter.
OF_THE_SWARM = (
    ("live", "peer_members", "Live peers, as this one sees them."),
    ("graph_changes", "peer_membership_changes_total", "Times that the set of live peers changed."),
    ("spectral_gap", "peer_spectral_gap", "Spectral gap of the mixing graph."),
)
OF_A_MEMBER = (
    ("uptime", "peer_uptime_seconds", "The peer's age when it took these figures."),
    ("step", "peer_step", "The run's progress, swarm.step."),
    ("own_steps", "peer_own_steps_total", "Optimizer steps that the peer took itself."),
    ("exchanges", "peer_exchanges_total", "Exchanges with neighbours."),
    ("bytes_sent", "peer_sent_bytes_total", "Bytes sent on all links."),
    ("bytes_received", "peer_received_bytes_total", "Bytes received on all links."),
    ("disagreement", "peer_disagreement", "RMS difference from a neighbour at the last exchange."),
)
OF_A_LINK = (
    ("bytes_sent", "peer_link_sent_bytes_total", "Bytes sent on the link."),
    ("bytes_received", "peer_link_received_bytes_total", "Bytes received on the link."),
    ("round_trip", "peer_link_round_trip_seconds", "The link's best recent round trip."),
)

Sources = Mapping[Any, Mapping[str, Any]]  # by their label values


def exposition(status: Mapping[str, Any], whole_swarm: bool) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Status(status, whole_swarm))
    return generate_latest(registry)


class _Status(Collector):
    def __init__(self, status: Mapping[str, Any], whole_swarm: bool) -> None:
        self._status = status
        self._members = {
            (printable(status["run"]), printable(member["name"])): member
            for member in status["members"]
            if whole_swarm or member["name"] == status["name"]
        }

    def collect(self) -> Iterator[Metric]:
        status = self._status
        own = (printable(status["run"]), printable(status["name"]))
        yield from _families(OF_THE_SWARM, {own: {**status, "live": len(status["members"])}})
        yield from _families(OF_A_MEMBER, {key: m for key, m in self._members.items() if m["uptime"]})
        links = {
            (*labels, printable(other)): link
            for labels, member in self._members.items()
            for other, link in member["link_figures"].items()
        }
        yield from _families(OF_A_LINK, links, "remote")
        roles = {(*labels, member["role"]): {"one": 1} for labels, member in self._members.items()}
        yield from _families((("one", "peer_role", "1, with the role as a label."),), roles, "role")
        logged = {
            (*labels, printable(name)): {"value": math.nan if value is None else value}
            for labels, member in self._members.items()
            for name, value in member["metrics"].items()
        }
        yield from _families((("value", "peer_metric", "What swarm.log was given."),), logged, "name")


def _families(table: tuple[tuple[str, str, str], ...], sources: Sources, *labels: str) -> Iterator[Metric]:
    for key, name, description in table:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(name, description, labels=("run", "peer", *labels))
        for values, source in sources.items():
            if source[key] is not None:
                family.add_metric(values, source[key])
        yield family
