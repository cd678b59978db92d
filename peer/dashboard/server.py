"""The dashboard's pages, and the one thread that samples the status and accepts connections."""

import contextlib
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qs

from peer.dashboard import metrics
from peer.dashboard.history import History
from peer.dashboard.listener import Listener
from peer.dashboard.view import SAMPLE_EVERY, pause_after
from peer.text import log

THREAD = "peer-dashboard"
JAVASCRIPT, CSS = "text/javascript; charset=utf-8", "text/css; charset=utf-8"
FILES = {
    "index.html": "text/html; charset=utf-8",
    "icon.svg": "image/svg+xml",
    "style.css": CSS,
    "uplot/uPlot.min.css": CSS,
    "uplot/uPlot.iife.min.js": JAVASCRIPT,
    **{f"{name}.js": JAVASCRIPT for name in ("main", "charts", "graph", "panels", "text")},
}

Status = Callable[[], Mapping[str, Any]]


@contextlib.contextmanager
def serve(host: str, port: int, status: Status) -> Iterator[int]:
    """Serve until the block ends, and yield the port. Host "" is every interface."""
    dashboard = _Dashboard(status)
    stop, stopped = socket.socketpair()
    with stop, stopped, Listener(host, port, dashboard.page) as listener:
        thread = threading.Thread(target=dashboard.run, args=(listener, stopped), name=THREAD, daemon=True)
        thread.start()
        try:
            yield listener.server_address[1]
        finally:
            stop.send(b"!")  # closing would not be heard while a forked child holds a copy
            thread.join()


class _Dashboard:
    def __init__(self, status: Status) -> None:
        self._status = status
        self._history = History()
        self._due = 0.0
        self._failed = False

    def run(self, listener: Listener, stopped: socket.socket) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(listener, selectors.EVENT_READ)
            selector.register(stopped, selectors.EVENT_READ)
            while True:
                if time.monotonic() >= self._due:
                    self._sample()
                for key, _ in selector.select(self._due - time.monotonic()):
                    if key.fileobj is stopped:
                        return
                    listener.handle_request()

    def page(self, path: str, query: str) -> tuple[str, bytes] | None:
        if path in ("/metrics", "/metrics/swarm"):
            return metrics.CONTENT_TYPE, metrics.exposition(self._status(), whole_swarm=path != "/metrics")
        if path == "/state":
            since = 0.0
            with contextlib.suppress(KeyError, ValueError):
                since = float(parse_qs(query)["since"][0])
            return "application/json", self._history.since(since, max(self._due - time.monotonic(), 0.0))
        name = path.removeprefix("/") or "index.html"
        if name in FILES:
            return FILES[name], (files("peer.dashboard") / "static" / name).read_bytes()
        return None

    def _sample(self) -> None:
        pause = SAMPLE_EVERY
        try:
            status = self._status()
            self._history.add(status)
            pause = pause_after(status)
        except Exception:
            if not self._failed:
                log.exception("the dashboard could not read this peer's status")
            self._failed = True
        self._due = time.monotonic() + pause
