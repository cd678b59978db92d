"""What the page and the terminal make of successive statuses: rates, and who came and went."""

import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from peer.text import printable

SAMPLE_EVERY = 1.0
MEMBERS_A_SECOND = 40
MOST_PEERS = 128  # drawn one by one; the rest count only in the totals and the events
MOST_EVENTS = 300
GONE_SHOWN_FOR = 300.0
READINGS = 5  # rates span this many of a member's reports

Json = dict[str, Any]


def pause_after(status: Mapping[str, Any]) -> float:
    """A large swarm is sampled less often, so that watching it costs no more."""
    return max(SAMPLE_EVERY, len(status["members"]) / MEMBERS_A_SECOND)


class _Readings:
    """One member's last few reports. Rates go by its own clock, however late each report came."""

    def __init__(self) -> None:
        self._reports: deque[Json] = deque(maxlen=READINGS)

    def add(self, member: Json) -> None:
        if member["uptime"] is None or (self._reports and member["uptime"] <= self._reports[-1]["uptime"]):
            return
        self._reports.append(member)

    def rate(self, counter: str, link: str | None = None) -> float | None:
        """None until there are two reports since the counter began."""
        first = last = None
        for report in self._reports:
            source = report if link is None else report["link_figures"].get(link)
            if source is not None:
                reading = (report["uptime"], source[counter])
                if first is None or last is None or reading[1] < last[1]:  # a link that was made again
                    first = reading
                last = reading
        if first is None or last is None or first is last:
            return None
        return float(round((last[1] - first[1]) / (last[0] - first[0]), 2))


class Watcher:
    def __init__(self) -> None:
        self.events: deque[Json] = deque(maxlen=MOST_EVENTS)
        self._members: dict[str, Json] = {}
        self._readings: dict[str, _Readings] = {}
        self._gone: dict[str, tuple[float, Json]] = {}
        self._time = 0.0

    def observe(self, status: Mapping[str, Any]) -> Json:
        """The view to draw. Every name in it is printable."""
        self._time = round(max(time.time(), self._time + 0.002), 3)  # a cursor, so it never goes back
        members = {member["id"]: member for member in status["members"]}
        if self._members:
            self._note_changes(members, status)
        self._members = members
        self._readings = {peer: self._readings.get(peer) or _Readings() for peer in members}
        for peer, member in members.items():
            self._readings[peer].add(member)
            self._gone.pop(member["name"], None)
        recent = [item for item in self._gone.items() if self._time - item[1][0] < GONE_SHOWN_FOR]
        self._gone = dict(recent[-MOST_PEERS // 4 :])

        by_name = {member["name"]: member for member in members.values()}
        shown = sorted(by_name, key=lambda name: name != status["name"])[:MOST_PEERS]
        rows = [self._row(by_name[name]) for name in shown] + [row for _, row in self._gone.values()]
        return {
            "time": self._time,
            "run": printable(status["run"]),
            "name": printable(status["name"]),
            "step": status["step"],
            "steps": status.get("steps"),
            "spectral_gap": status["spectral_gap"],
            "live": len(members),
            "sending": sum(readings.rate("bytes_sent") or 0 for readings in self._readings.values()),
            "bytes_sent": sum(member["bytes_sent"] for member in members.values()),
            "peers": sorted(rows, key=lambda row: row["name"]),
            "links": self._links({name: by_name[name] for name in shown}),
        }

    def _note_changes(self, members: Mapping[str, Json], status: Mapping[str, Any]) -> None:
        def note(kind: str, member: Json) -> None:
            name = printable(member["name"])
            self.events.append({"time": self._time, "kind": kind, "name": name, "step": status["step"]})

        for peer, member in self._members.items():
            if peer not in members:
                kind = "left" if peer in status.get("left", ()) else "lost"
                kind = "finished" if member["role"] == "done" else kind
                note(kind, member)
                still = {"state": kind, "live": False, "speed": None, "sending": None, "receiving": None}
                self._gone[member["name"]] = (self._time, self._row(member) | still)
        for peer, member in members.items():
            if peer not in self._members:
                note("returned" if member["name"] in self._gone else "joined", member)

    def _row(self, member: Json) -> Json:
        readings = self._readings[member["id"]]
        return {
            "name": printable(member["name"]),
            "address": member["address"] and printable(member["address"]),
            "state": member["role"],
            "live": True,
            "uptime": member["uptime"],
            "step": None if member["uptime"] is None else member["step"],
            "speed": readings.rate("own_steps"),
            "sending": readings.rate("bytes_sent"),
            "receiving": readings.rate("bytes_received"),
            "disagreement": member["disagreement"],
            "metrics": {printable(name): value for name, value in member["metrics"].items()},
        }

    def _links(self, members: Mapping[str, Json]) -> list[Json]:
        """Each link once, with the bytes a second of both ways together."""
        links: dict[tuple[str, str], Json] = {}
        for name, member in members.items():
            readings = self._readings[member["id"]]
            for other in member["links"]:
                ends = (name, other) if name < other else (other, name)
                if other not in members or (ends in links and links[ends]["rate"] is not None):
                    continue
                out, back = readings.rate("bytes_sent", other), readings.rate("bytes_received", other)
                links[ends] = {
                    "ends": [printable(end) for end in ends],
                    "rate": None if out is None or back is None else round(out + back),
                    "round_trip": member["link_figures"].get(other, {}).get("round_trip"),
                }
        return [links[ends] for ends in sorted(links)]
