"""The process's one event-loop thread, and each peer's thread for tensor work."""

import asyncio
import concurrent.futures
import os
import queue
import random
import threading
import time
from collections.abc import Callable, Coroutine
from functools import cache, partial
from typing import Any, TypeVar

from peer.errors import PeerError

T = TypeVar("T")

_starting = threading.Lock()


@cache
def _started_loop() -> tuple[asyncio.AbstractEventLoop, int]:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="peer-network", daemon=True).start()
    return loop, os.getpid()


def event_loop() -> asyncio.AbstractEventLoop:
    """gRPC's objects belong to one loop, so all peers in a process share it."""
    with _starting:
        loop, owner = _started_loop()
    if owner != os.getpid():
        raise PeerError("this process was forked from one that ran a peer: start it with 'spawn' instead")
    return loop


def submit(coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, event_loop())


def wait(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run on the event loop and block. Ctrl-C cancels it."""
    future = submit(coroutine)
    try:
        return future.result()
    finally:
        future.cancel()


class ThreadHost:
    """Real time and real threads for the protocol."""

    def __init__(self, on_crash: Callable[[BaseException], None]) -> None:
        self.random = random.Random()
        self._loop = event_loop()
        self._on_crash = on_crash
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._worker = threading.Thread(target=self._work, name="peer-tensors", daemon=True)
        self._worker.start()

    def now(self) -> float:
        return time.monotonic()

    def later(self, delay: float, callback: Callable[[], object]) -> None:
        if delay <= 0:
            self._loop.call_soon(self._guarded, callback)
        else:
            self._loop.call_later(delay, self._guarded, callback)

    def soon(self, callback: Callable[[], object]) -> None:
        self._loop.call_soon_threadsafe(self._guarded, callback)

    def work(self, job: Callable[[], T], then: Callable[[T], object]) -> None:
        self._jobs.put(lambda: self.soon(partial(then, job())))

    def close(self) -> None:
        """Wait for the worker: a thread that is inside torch when Python exits aborts the process."""
        self._jobs.put(None)
        self._worker.join()

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            self._guarded(job)
            del job

    def _guarded(self, callback: Callable[[], object]) -> None:
        try:
            callback()
        except Exception as error:
            self._on_crash(error)
