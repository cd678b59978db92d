"""The search for other peers: hints go to the dialler, and its answers become reasons for the user."""

import math
import time
from collections.abc import Callable

from peer import limits
from peer.errors import RefusedError
from peer.network.discovery import Discovery, Hints
from peer.protocol.dialling import DialResult
from peer.protocol.stack import Stack
from peer.settings import Settings
from peer.text import log

DISCOVERY_WINDOW = 3.0
NAME_CLASH_WINDOW = 8.0  # longer than this peer's previous life takes to time out


class Search:
    def __init__(self, settings: Settings) -> None:
        self._listen_host = settings.listen.host
        self._discovery = Discovery(settings, self._on_hints)
        self._name_clash = (-math.inf, "")
        self._told: dict[str, str] = {}

    def start(self, stack: Stack, port: int) -> None:
        self._stack, self._port, self._started_at = stack, port, time.monotonic()
        announced = port if stack.membership.me.addresses else None
        self._discovery.start(f"{stack.mesh.id:016x}", self._listen_host, announced)
        self._on_hints(self._discovery.hints)

    async def close(self) -> None:
        await self._discovery.close()

    @property
    def age(self) -> float:
        return time.monotonic() - self._started_at

    @property
    def name_is_taken(self) -> bool:
        return time.monotonic() - self._name_clash[0] < DISCOVERY_WINDOW

    def listed(self) -> dict[str, DialResult | None]:
        """How each listed peer, other than this one, last answered; None while its first dial lasts."""
        hints = self._discovery.hints
        tried: dict[str, list[DialResult | None]] = {
            str(name): [DialResult(failure=why)] for name, why in hints.unresolved.items()
        }
        for address in sorted(hints.listed):
            name, result = str(hints.names.get(address, address)), self._stack.dialler.result(str(address))
            # `localhost` stands for two addresses, and this peer may listen on only one.
            if name != f"localhost:{self._port}" and not (result and result.peer == self._stack.mesh.id):
                tried.setdefault(name, []).append(result)
        return {name: max(results, key=_how_telling) for name, results in tried.items()}

    def raise_if_refused(self) -> None:
        """A misconfigured peer must not train alone and report success."""
        if self._stack.mesh.links:
            return
        if self.name_is_taken and self.age > NAME_CLASH_WINDOW:
            raise RefusedError(self._name_clash[1])
        listed = self.listed()
        refusals = [
            _refusal(address, result) for address, result in listed.items() if result and result.refused
        ]
        if refusals and (len(refusals) == len(listed) or self.age > DISCOVERY_WINDOW):
            raise RefusedError("; ".join(refusals[:3]))

    def describe(self) -> str:
        reasons = [
            f"{address}: {result.failure}" if result else address
            for address, result in self.listed().items()
            if result is None or result.failure
        ]
        return "; ".join([*reasons[:4], self._discovery.describe()])

    def noting(self, address: str, ended: Callable[[DialResult], None]) -> Callable[[DialResult], None]:
        """`ended`, for a dial whose answer the user may need to hear."""

        def note(result: DialResult) -> None:
            # While a listed peer refuses a lone starter, `raise_if_refused` does the telling.
            starting = not self._stack.mesh.links and self.age < DISCOVERY_WINDOW
            quiet = starting and address in map(str, self._discovery.hints.listed)
            if result.refused and not quiet and self._told.get(address) != result.failure:
                self._told = dict([*self._told.items(), (address, result.failure)][-limits.LINKS :])
                log.warning("%s", _refusal(address, result))
            if result.name_taken:
                self._name_clash = (time.monotonic(), _refusal(address, result))
            ended(result)

        return note

    def _on_hints(self, hints: Hints) -> None:
        self._stack.dialler.set_hints(str(address) for address in hints.listed | hints.found)


def _how_telling(result: DialResult | None) -> tuple[bool, ...]:
    """Of a name's several addresses, the answer to report."""
    return (False,) if result is None else (True, not result.failure, result.refused)


def _refusal(address: str, result: DialResult) -> str:
    return f"{address} refused this peer: {result.failure}"
