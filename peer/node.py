"""Averaging without training: `Node` for plain code and `AsyncNode` for asyncio."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from peer import threads
from peer.engine import Engine, new_name
from peer.errors import PeerError, PeerTimeoutError
from peer.layout import Layout
from peer.neighbourhood import Neighbourhood, Round
from peer.network.search import DISCOVERY_WINDOW
from peer.protocol.rounds import Mean
from peer.protocol.stack import Stack
from peer.settings import load_settings
from peer.tensors.averaging import Bundle, Tensors
from peer.wire.peer_pb2 import TRAINING, Pulse, Record, Share


@dataclass(frozen=True)
class Average:
    tensors: Tensors  # the ones passed in, now holding the mean
    participants: list[str]

    def __float__(self) -> float:
        return float(self.tensors.detach())  # type: ignore[union-attr]


def deliver(tensors: Tensors, bundle: Bundle, mean: Mean | None) -> Average:
    assert mean is not None
    if mean.weight == 0:
        raise PeerError("every participant gave weight 0, so there is no mean")
    bundle.fill(mean.payloads)
    return Average(tensors, mean.participants)


class Member:
    """What nodes and training swarms have in common."""

    _engine: Engine

    @property
    def name(self) -> str:
        return self._engine.identity.name

    @property
    def address(self) -> str:
        """Where other peers can reach this one."""
        return self._engine.address

    @property
    def members(self) -> list[str]:
        """The sorted names of the live peers, this one included."""
        return self._engine.members

    def status(self) -> dict[str, Any]:
        """What `peer status --json` prints."""
        return self._engine.status()


class _BaseNode(Member):
    def __init__(self, **settings: Any) -> None:
        layout = Layout(load_settings(settings))
        loaded = layout.completed_settings()
        self._engine = engine = Engine(loaded, loaded.name or new_name(), layout, layout.describe())
        self._exchanges = 0
        self._disagreement: float | None = None
        self._mixing = threading.Lock()
        engine.figures = lambda: Pulse(exchanges=self._exchanges, disagreement=self._disagreement)

        def extend(stack: Stack) -> None:
            self._neighbourhood = engine.neighbourhood = Neighbourhood(stack, layout, strict=True)

        engine.start(Record(role=TRAINING), extend)

    async def _wait_for(self, count: int, timeout: float | None) -> None:
        engine = self._engine

        def enough() -> bool:
            if len(engine.mesh.membership.members) >= count:
                return True
            engine.search.raise_if_refused()
            return False

        if not await engine.until(enough, timeout):
            raise PeerTimeoutError(
                f"only {len(engine.members)} of {count} peers after {timeout:g} s "
                f"({engine.search.describe()})"
            )

    async def _average(self, bundle: Bundle, timeout: float | None) -> Mean | None:
        await self._look_for_peers()
        return await self._engine.average(bundle, timeout)

    def _neighbor_average(
        self, tensors: Tensors, codec: str, timeout: float | None, cancelled: Callable[[], bool]
    ) -> Average:
        bundle = Bundle(tensors, codec=codec)

        async def one_round() -> Round:
            await self._neighbourhood.begin()
            return await self._neighbourhood.mix(bundle, Share())

        def check_cancelled() -> None:
            if cancelled():
                raise PeerError("the call was cancelled")

        if not self._neighbourhood.in_use:
            threads.wait(self._look_for_peers())
        leave_epoch = self._neighbourhood.lockstep.leave_epoch
        with self._mixing:
            result = self._engine.drive(one_round(), leave_epoch, check_cancelled, timeout)
        self._exchanges, self._disagreement = self._exchanges + len(result.heard), result.disagreement
        return Average(tensors, sorted([self.name, *result.heard]))

    async def _look_for_peers(self) -> None:
        engine = self._engine

        def has_looked() -> bool:
            """A call straight after construction must not outrun the first dials."""
            answers = [
                result is not None and bool(result.failure) for result in engine.search.listed().values()
            ]
            return len(engine.mesh.membership.members) > 1 or all(answers)

        await engine.until(has_looked, DISCOVERY_WINDOW - engine.search.age)
        engine.search.raise_if_refused()


class Node(_BaseNode):
    """A peer that averages tensors. It is live from construction until `close`."""

    def __enter__(self) -> "Node":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._engine.close(linger=error is None)

    def close(self) -> None:
        self._engine.close(linger=True)

    def wait_for(self, count: int, timeout: float | None = None) -> None:
        """Block until `count` peers are live, this one included."""
        threads.wait(self._wait_for(count, timeout))

    def average(
        self, tensors: Tensors, weight: float = 1, *, codec: str = "none", timeout: float | None = None
    ) -> Average:
        """Replace `tensors` with their weighted mean over the live peers, all of which must call this.

        If it raises, the tensors are as they were.
        """
        bundle = Bundle(tensors, weight, codec)
        return deliver(tensors, bundle, threads.wait(self._average(bundle, timeout)))

    def neighbor_average(
        self, tensors: Tensors, *, codec: str = "none", timeout: float | None = None
    ) -> Average:
        """One round X <- W X on the topology, in place. All live peers must call this."""
        return self._neighbor_average(tensors, codec, timeout, lambda: False)


class AsyncNode(_BaseNode):
    """`Node` for asyncio callers, on any event loop."""

    async def __aenter__(self) -> "AsyncNode":
        return self

    async def __aexit__(self, error: type[BaseException] | None, *_: object) -> None:
        await asyncio.to_thread(self._engine.close, linger=error is None)

    async def close(self) -> None:
        await self.__aexit__(None)

    async def wait_for(self, count: int, timeout: float | None = None) -> None:
        await asyncio.wrap_future(threads.submit(self._wait_for(count, timeout)))

    async def average(
        self, tensors: Tensors, weight: float = 1, *, codec: str = "none", timeout: float | None = None
    ) -> Average:
        bundle = await asyncio.to_thread(Bundle, tensors, weight, codec)
        mean = await asyncio.wrap_future(threads.submit(self._average(bundle, timeout)))
        return await asyncio.to_thread(deliver, tensors, bundle, mean)

    async def neighbor_average(
        self, tensors: Tensors, *, codec: str = "none", timeout: float | None = None
    ) -> Average:
        over = threading.Event()
        try:
            return await asyncio.to_thread(self._neighbor_average, tensors, codec, timeout, over.is_set)
        finally:
            over.set()
