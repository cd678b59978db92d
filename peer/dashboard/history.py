"""The serving peer's memory of the run, so that a page opened late has the charts and the timeline too."""

import json
import threading
from collections import deque
from collections.abc import Mapping
from typing import Any

from peer.dashboard.view import Json, Watcher

RECENT_SAMPLES = 300
OLDER_SAMPLES = 300
MOST_METRICS = 32
CHARTED = ("uptime", "step", "speed", "sending", "receiving", "disagreement")


class History:
    """Keeps every recent sample, and before those an ever thinner selection that spans the whole run."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watcher = Watcher()
        self._view: Json = {}
        self._began = 0.0
        # Encoded once: a page that opens must not hold the interpreter's lock for long.
        self._recent: deque[tuple[float, bytes]] = deque()
        self._older: list[tuple[float, bytes]] = []
        self._retired, self._stride = 0, 1

    def add(self, status: Mapping[str, Any]) -> None:
        with self._lock:
            self._view = view = self._watcher.observe(status)
            self._began = self._began or view["time"]
            self._recent.append((view["time"], _encode(_sample(view))))
            if len(self._recent) > RECENT_SAMPLES:
                self._retire(self._recent.popleft())

    def since(self, time: float, next_in: float) -> bytes:
        """JSON with the present view, and the samples and events after `time`."""
        with self._lock:
            samples = [sample for taken, sample in (*self._older, *self._recent) if taken > time]
            events = [event for event in self._watcher.events if event["time"] > time]
            rest = {"began": self._began, "next_in": round(next_in, 3), "view": self._view, "events": events}
        return b'{"samples":[' + b",".join(samples) + b"]," + _encode(rest)[1:]

    def _retire(self, sample: tuple[float, bytes]) -> None:
        if self._retired % self._stride == 0:
            self._older.append(sample)
        self._retired += 1
        if len(self._older) > OLDER_SAMPLES:
            self._older, self._stride = self._older[::2], 2 * self._stride


def _sample(view: Json) -> Json:
    peers = [peer for peer in view["peers"] if peer["live"]]
    columns = {key: [_short(peer[key]) for peer in peers] for key in CHARTED}
    for name in sorted({name for peer in peers for name in peer["metrics"]})[:MOST_METRICS]:
        columns[f"metric:{name}"] = [_short(peer["metrics"].get(name)) for peer in peers]
    return {"time": view["time"], "live": view["live"], "names": [peer["name"] for peer in peers], **columns}


def _short(value: float | None) -> float | None:
    return float(f"{value:.5g}") if isinstance(value, float) and abs(value) < 1000 else value


def _encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
