"""Why this machine does or does not reach a peer, one layer at a time."""

import asyncio
import contextlib
import errno
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from peer.address import DEFAULT_PORT, Address
from peer.errors import PeerError
from peer.network import local_peers, rpc
from peer.network.client import Client
from peer.network.discovery import Discovery, resolve
from peer.network.handshake import Identity
from peer.network.probe import DIAL_BACK_TIMEOUT, MOST_PADDING, why
from peer.network.tls import Credentials
from peer.settings import Settings
from peer.wire.peer_pb2 import ProbeRequest

TIMEOUT = 4.0
BROWSE_SECONDS = 2.0
SLOW_ROUND_TRIP = 0.5
SLOW_LINK = 1e6 / 8


@dataclass(frozen=True)
class Finding:
    check: str
    level: Literal["ok", "note", "failed"]
    detail: str
    fix: str = ""


def local_peer(credentials: Credentials, run: str | None) -> tuple[Address, Identity] | None:
    for address in local_peers.addresses():
        with contextlib.suppress(PeerError), Client(address, credentials) as client:
            identity = Identity.of(client.probe(ProbeRequest(describe=True), timeout=1.0).hello)
            if run in (None, identity.run):
                return address, identity
    return None


def find_peers(settings: Settings) -> tuple[list[Address], str]:
    """The addresses that a peer with these settings would try, and how it would look for them."""

    async def look() -> tuple[list[Address], str]:
        discovery = Discovery(settings, lambda hints: None)
        listed = sorted({*discovery.hints.listed, *discovery.hints.unresolved})
        if settings.mdns and not listed:
            discovery.start("doctor", settings.listen.host, None)
            await asyncio.sleep(BROWSE_SECONDS)
            await discovery.close()
        return listed or sorted(discovery.hints.found), discovery.describe()

    return asyncio.run(look())


def examine(
    address: Address, settings: Settings, credentials: Credentials, own: Identity | None, own_port: int | None
) -> Iterator[Finding]:
    """Stops at the first layer that fails. `own` is the peer to compare with, and `own_port` its port."""
    try:
        endpoints = asyncio.run(resolve(address))
    except PeerError as error:
        yield Finding("name", "failed", str(error), "check the spelling, or give an IP address")
        return
    yield Finding("name", "ok", ", ".join(endpoint.host for endpoint in endpoints))
    failures = {}
    for endpoint in endpoints:
        try:
            socket.create_connection((endpoint.host, endpoint.port), TIMEOUT).close()
            break
        except OSError as error:
            failures[endpoint] = error
    else:
        refused = any(isinstance(error, ConnectionRefusedError) for error in failures.values())
        fix = f"check that the host is up, and open TCP port {address.port} in its firewall"
        if refused:
            fix = "start a peer there, and check that its `listen` has this port and is not loopback only"
        yield Finding("from here", "failed", "; ".join(f"{at}: {why(e)}" for at, e in failures.items()), fix)
        return
    yield Finding("from here", "ok", f"{endpoint} accepts connections")
    with Client(endpoint, credentials) as client:
        try:
            hello = client.probe(ProbeRequest(describe=True), TIMEOUT).hello
        except PeerError as error:
            fix = "check that the port is a peer's, and that no proxy in between ends TLS"
            if rpc.WRONG_SECRET in str(error):
                fix = "run `peer secret` there, and set PEER_SECRET or secret_file to it here"
            yield Finding("TLS", "failed", str(error), fix)
            return
        yield Finding("TLS", "ok", f"'{hello.name}' has the same secret")
        yield from _compare(Identity.of(hello), settings.run or (own.run if own else None), own)
        try:
            yield _dial_back(client, settings, own_port)
            yield from _measure(client)
        except PeerError as error:
            yield Finding("link", "failed", str(error), "large packets may be lost: check the MTU of any VPN")


def _compare(theirs: Identity, run: str | None, own: Identity | None) -> Iterator[Finding]:
    if run is None:
        yield Finding("run", "note", f"it is in run '{theirs.run}'", "give --run to compare")
    elif run != theirs.run:
        yield Finding(
            "run", "failed", f"it is in run '{theirs.run}', not '{run}'", "give both the same `run`"
        )
        return
    else:
        yield Finding("run", "ok", f"'{run}'")
    if own is None:
        detail = f"it has {len(theirs.manifest)} tensors"
        yield Finding("model", "note", detail, "give --task, or start a peer here, to compare")
    elif objection := own.objection(theirs.hello(0, "")):
        yield Finding("model", "failed", objection, "run the same code, on the same frozen weights, on both")
    else:
        yield Finding("model", "ok", f"the same {len(theirs.manifest)} tensors")


def _dial_back(client: Client, settings: Settings, own_port: int | None) -> Finding:
    if settings.advertise == "none":
        return Finding("back to here", "ok", "not needed: advertise is none")
    port = own_port or settings.listen.port
    with contextlib.ExitStack() as stack:
        if own_port is None:
            host = settings.listen.host
            both = not host and socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
            port = DEFAULT_PORT if port is None else port
            try:
                listener = socket.create_server((host, port), family=family, dualstack_ipv6=both)
                port = stack.enter_context(listener).getsockname()[1]
            except OSError as error:
                if error.errno != errno.EADDRINUSE:  # then whoever has the port can answer
                    return Finding(
                        "back to here", "failed", f"cannot listen: {why(error)}", "correct `listen`"
                    )
        request = ProbeRequest(dial_back=str(settings.advertise or f":{port}"))
        reply = client.probe(request, TIMEOUT + DIAL_BACK_TIMEOUT)
    if not reply.dial_back_failure:
        return Finding("back to here", "ok", f"it reaches this machine at {reply.dialled_back}")
    return Finding(
        "back to here",
        "note",
        f"it cannot reach {reply.dialled_back}: {reply.dial_back_failure}",
        f"a peer here can still dial out; to be dialled, open or forward TCP port {port} and set `advertise`",
    )


def _measure(client: Client) -> Iterator[Finding]:
    def seconds(request: ProbeRequest) -> float:
        started = time.perf_counter()
        client.probe(request, 5 * TIMEOUT)
        return time.perf_counter() - started

    round_trip = statistics.median(seconds(ProbeRequest()) for _ in range(5))
    slow = round_trip > SLOW_ROUND_TRIP
    fix = "look for a full link or a distant VPN relay" if slow else ""
    yield Finding("round trip", "note" if slow else "ok", f"{1000 * round_trip:.1f} ms", fix)

    def rate(request: Callable[[int], ProbeRequest]) -> float:
        size = 1 << 14
        while (taken := max(seconds(request(size)) - round_trip, 1e-4)) < 0.4 and size < MOST_PADDING:
            size *= 2
        return size / taken

    up = rate(lambda size: ProbeRequest(padding=bytes(size)))
    down = rate(lambda size: ProbeRequest(reply_padding=size))
    slow = min(up, down) < SLOW_LINK
    fix = (
        "a joiner downloads the whole model, which will take long; LoRA sends only the adapter"
        if slow
        else ""
    )
    yield Finding(
        "bandwidth", "note" if slow else "ok", f"{up * 8e-6:.1f} Mbit/s out, {down * 8e-6:.1f} Mbit/s in", fix
    )
