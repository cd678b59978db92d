"""Averaging without training: `Node` for plain code and `AsyncNode` for asyncio."""

import asyncio
from dataclasses import dataclass
from typing import Any

from peer import threads
from peer.engine import DISCOVERY_WINDOW, Engine, new_name
from peer.errors import PeerError, PeerTimeoutError
from peer.protocol.rounds import Mean
from peer.settings import load_settings
from peer.tensors.averaging import Bundle, Tensors
from peer.wire.peer_pb2 import TRAINING, Record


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
        loaded = load_settings(settings)
        self._engine = Engine(loaded, loaded.name or new_name())
        self._engine.start(Record(role=TRAINING))

    async def _wait_for(self, count: int, timeout: float | None) -> None:
        engine = self._engine

        def enough() -> bool:
            if len(engine.mesh.membership.members) >= count:
                return True
            engine.raise_if_refused()
            return False

        if not await engine.until(enough, timeout):
            raise PeerTimeoutError(
                f"only {len(engine.members)} of {count} peers after {timeout:g} s "
                f"({engine.describe_search()})"
            )

    async def _average(self, bundle: Bundle, timeout: float | None) -> Mean | None:
        engine = self._engine

        def has_looked() -> bool:
            """A call straight after construction must not outrun the first dials."""
            answers = [result is not None and bool(result.failure) for result in engine.unreached().values()]
            return len(engine.mesh.membership.members) > 1 or all(answers)

        await engine.until(has_looked, DISCOVERY_WINDOW - engine.age)
        engine.raise_if_refused()
        return await engine.average(bundle, timeout)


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

    def average(self, tensors: Tensors, weight: float = 1, *, timeout: float | None = None) -> Average:
        """Replace `tensors` with their weighted mean over the live peers, all of which must call this.

        If it raises, the tensors are as they were.
        """
        bundle = Bundle(tensors, weight)
        return deliver(tensors, bundle, threads.wait(self._average(bundle, timeout)))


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

    async def average(self, tensors: Tensors, weight: float = 1, *, timeout: float | None = None) -> Average:
        bundle = await asyncio.to_thread(Bundle, tensors, weight)
        mean = await asyncio.wrap_future(threads.submit(self._average(bundle, timeout)))
        return await asyncio.to_thread(deliver, tensors, bundle, mean)
