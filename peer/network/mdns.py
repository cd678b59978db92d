"""Announces this peer on the local network, and finds the others of its run."""

import asyncio
import hashlib
import ipaddress
from collections.abc import Callable

from zeroconf import DNSQuestionType, ServiceInfo, ServiceStateChange, Zeroconf
from zeroconf.asyncio import AsyncServiceBrowser, AsyncZeroconf

from peer.address import Address
from peer.errors import PeerError
from peer.network.interfaces import MAX_HOSTS, interfaces, local_hosts

SERVICE_TYPE = "_gossip-peer._tcp.local."
# Any one live peer leads to the rest, so forgetting some costs nothing.
MAX_SERVICES = 128
# Repeating the announcement joins networks that were apart. Four repeats fit in a record's life,
# so a live peer outlasts lost packets, and a killed one is forgotten in minutes.
ANNOUNCE_EVERY = 30.0
RECORD_TTL = 120


class Mdns:
    """One peer's mDNS. The constructor can block on a name look-up; `run` belongs on the event loop."""

    def __init__(
        self,
        run: str,
        instance: str,
        listen_host: str,
        port: int | None,
        on_change: Callable[[frozenset[Address]], None],
    ) -> None:
        hosts, adapters = local_hosts(listen_host), interfaces()
        self.interfaces = _covered(listen_host, hosts, adapters)
        self._on_change = on_change
        self._announces = port is not None
        self._services: dict[str, frozenset[Address]] = {}
        # Linux hands a socket the multicast of every interface that any process joined,
        # so a peer on loopback has to ignore other machines itself.
        on_loopback = self.interfaces == ["127.0.0.1"]
        self._this_machine = {host for adapter in adapters for host in adapter} if on_loopback else None
        self._prefix = _digest(run) + "-"
        label = self._prefix + _digest(instance)
        self._info = ServiceInfo(
            SERVICE_TYPE,
            f"{label}.{SERVICE_TYPE}",
            port=port or 0,
            server=f"{label}.local.",
            parsed_addresses=hosts,
            host_ttl=RECORD_TTL,
        )

    async def run(self) -> None:
        """Announces and browses until it is cancelled. Raises if it cannot start."""
        if not self.interfaces:
            raise PeerError("no network interface has the listening address")
        service = AsyncZeroconf(interfaces=self.interfaces)
        zeroconf = service.zeroconf
        # Cancelling zeroconf's start-up would break its close, so it always runs to the end.
        starting = asyncio.create_task(zeroconf.async_wait_for_start())
        try:
            await asyncio.shield(starting)
            if not zeroconf.engine.senders:
                raise PeerError(f"no multicast on {', '.join(self.interfaces)}")
            # Ask for multicast answers: a unicast one reaches just one of the processes on port 5353.
            async with AsyncServiceBrowser(
                zeroconf, SERVICE_TYPE, handlers=[self._on_service], question_type=DNSQuestionType.QM
            ):
                self._ask_now(zeroconf)
                if self._announces:
                    # Cooperating skips a second of probing, which a random name does not need.
                    await (await service.async_register_service(self._info, cooperating_responders=True))
                while True:
                    await asyncio.sleep(ANNOUNCE_EVERY)
                    if self._announces:
                        zeroconf.async_send(zeroconf.generate_service_broadcast(self._info, None))
                    for name in list(self._services):  # the browser does not report expired addresses
                        self._on_service(zeroconf, SERVICE_TYPE, name, ServiceStateChange.Updated)
        finally:
            await asyncio.gather(starting, return_exceptions=True)
            # One goodbye; left to itself, zeroconf would spend 250 ms on three.
            if goodbye := zeroconf.generate_unregister_all_services():
                zeroconf.async_send(goodbye)
            await service.async_close()

    def _ask_now(self, zeroconf: Zeroconf) -> None:
        # A probe is answered at once; a plain query up to a second later (RFC 6762, section 6).
        probe = zeroconf.generate_service_query(self._info)
        probe.questions[0].unicast = False
        zeroconf.async_send(probe)

    def _on_service(
        self, zeroconf: Zeroconf, service_type: str, name: str, state_change: ServiceStateChange
    ) -> None:
        # Anyone can send these records, so take only names of exactly the form that peers make.
        label = name.removesuffix(f".{SERVICE_TYPE}").removeprefix(self._prefix)
        ours = name == f"{self._prefix}{label}.{SERVICE_TYPE}" and len(label) == 16 and label.isalnum()
        if not ours or not name.isascii() or name == self._info.name:
            return
        self._services.pop(name, None)
        info = ServiceInfo(SERVICE_TYPE, name)
        if state_change is not ServiceStateChange.Removed and info.load_from_cache(zeroconf) and info.port:
            hosts = [host for host in info.parsed_addresses() if self._may_dial(host)]
            self._services[name] = frozenset(Address(host, info.port) for host in hosts[:MAX_HOSTS])
            if len(self._services) > MAX_SERVICES:
                del self._services[next(iter(self._services))]
        self._on_change(frozenset().union(*self._services.values()))

    def _may_dial(self, host: str) -> bool:
        ip = ipaddress.ip_address(host)
        if ip.is_unspecified or ip.is_multicast or (ip.version == 6 and ip.is_link_local):
            return False
        return self._this_machine is None or ip.is_loopback or host in self._this_machine


def _covered(listen_host: str, hosts: list[str], adapters: list[list[str]]) -> list[str]:
    """One address on each interface that the server listens on; IPv4 where the interface has it."""
    if hosts and all(Address(host, 0).is_loopback for host in hosts):
        return ["127.0.0.1"]  # for ::1 too, which carries no multicast
    everywhere = Address(listen_host, 0).is_wildcard
    covered = []
    for adapter in adapters:
        served = [host for host in adapter if host in hosts]
        ipv4 = [host for host in served + adapter if ":" not in host]
        if served or everywhere:
            covered += (ipv4 or served)[:1]
    return covered


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
