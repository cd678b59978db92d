"""The gRPC service and the dialler: they turn connections into links of the mesh."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import Callable, Coroutine, Iterator, Mapping
from functools import partial
from typing import Any

from peer import forks, limits
from peer.address import DEFAULT_PORT, Address, Listen, parse_address
from peer.errors import PeerError, ProtocolError, UsageError
from peer.network import framing, rpc
from peer.network.discovery import resolve
from peer.network.handshake import Identity
from peer.network.interfaces import local_hosts
from peer.network.link import BROKEN, CLOSING_GRACE, GrpcLink, Lane, Traffic
from peer.network.probe import serve_probe
from peer.network.rpc import grpc
from peer.network.tls import Credentials
from peer.protocol.dialling import DialResult
from peer.protocol.mesh import Mesh
from peer.text import log
from peer.wire.peer_pb2 import Frame, Hello, StateChunk, StatusReply, Welcome

HANDSHAKE_TIMEOUT = 8.0
PORTS_TO_TRY = 100

# Calls back with the packed states that make up the model, or with the reason why it cannot.
Exporter = Callable[[Callable[[Iterator[memoryview] | str], None]], None]


class Transport:
    def __init__(
        self,
        mesh: Mesh,
        identity: Identity,
        credentials: Credentials,
        traffic: Traffic,
        status: Callable[[], Mapping[str, Any]],
        on_dialled: Callable[[str], None],
        on_crash: Callable[[BaseException], None],
    ) -> None:
        self.exporter: Exporter = lambda then: then("it holds no run's model")
        self._mesh = mesh
        self._identity = identity
        self._credentials = credentials
        self._channel_credentials = rpc.channel_credentials(credentials)
        self._traffic = traffic
        self._status = status
        self._on_dialled = on_dialled
        self._on_crash = on_crash
        self._bulk_lanes: dict[int, asyncio.Future[tuple[Lane, asyncio.Event]]] = {}
        self._dials: set[asyncio.Task[None]] = set()
        self._running: set[asyncio.Future[None]] = set()
        self._objections: dict[str, None] = {}
        self._cleanup = contextlib.ExitStack()
        self._health = rpc.health.aio.HealthServicer()
        self._server = grpc.aio.server(options=rpc.SERVER_OPTIONS, maximum_concurrent_rpcs=4 * limits.LINKS)

    async def listen(self, listen: Listen) -> int:
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Control": grpc.stream_stream_rpc_method_handler(self._serve_control),
            "Bulk": grpc.stream_stream_rpc_method_handler(self._serve_bulk),
            "Status": grpc.unary_unary_rpc_method_handler(self._serve_status),
            "Export": grpc.unary_stream_rpc_method_handler(self._serve_export),
            "Probe": grpc.unary_unary_rpc_method_handler(partial(serve_probe, self._identity)),
        }
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(rpc.SERVICE, handlers)])
        rpc.health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        await self._health.set(rpc.TRAINING_SERVICE, rpc.health_pb2.HealthCheckResponse.NOT_SERVING)
        port = self._bind(listen)
        self._cleanup.enter_context(forks.keep_from_children(port=port))
        await self._server.start()
        return port

    async def report_training(self) -> None:
        await self._health.set(rpc.TRAINING_SERVICE, rpc.health_pb2.HealthCheckResponse.SERVING)

    def dial(self, address: str, ended: Callable[[DialResult], None]) -> None:
        self._spawn(self._dial(address, ended))

    async def close(self) -> None:
        """Close calls, then the server, then channels. The mesh has already said goodbye."""
        if self._running:
            await asyncio.wait(self._running, timeout=2 * CLOSING_GRACE)
        for task in self._dials:
            task.cancel()
        await self._server.stop(None)
        await asyncio.gather(*self._dials, return_exceptions=True)
        self._cleanup.close()

    def _bind(self, listen: Listen) -> int:
        # One concrete address: given a name, gRPC is content with binding any one of its records.
        hosts = [listen.host or "::"] if Address(listen.host, 0).is_wildcard else local_hosts(listen.host)
        if not hosts:
            raise UsageError(f"listen: cannot resolve {listen.host}")
        host = hosts[0]
        ports = range(DEFAULT_PORT, DEFAULT_PORT + PORTS_TO_TRY) if listen.port is None else [listen.port]
        for port in ports:
            with contextlib.suppress(RuntimeError):
                return self._server.add_secure_port(
                    str(Address(host, port)), rpc.server_credentials(self._credentials)
                )
        raise UsageError(
            f"listen: cannot listen on {Address(listen.host or '0.0.0.0', ports[0])}: "
            "the port is taken or not allowed, or the address is not this machine's"
        )

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        def finished(task: asyncio.Task[None]) -> None:
            self._dials.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._on_crash(error)

        task = asyncio.create_task(coroutine)
        self._dials.add(task)
        task.add_done_callback(finished)

    async def _carry(self, link: GrpcLink) -> None:
        ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._running.add(ended)
        try:
            await link.run(self._mesh.receive)
        except Exception as error:
            self._on_crash(error)
        finally:
            self._mesh.drop(link)
            self._running.discard(ended)
            ended.set_result(None)

    async def _dial(self, address: str, ended: Callable[[DialResult], None]) -> None:
        try:
            endpoints = await resolve(parse_address(address))
        except PeerError as error:
            ended(DialResult(failure=str(error)))
            return
        result = DialResult()
        for endpoint in endpoints:
            async with contextlib.AsyncExitStack() as stack:
                result, link = await self._connect(stack, endpoint, address)
                if link is not None:
                    self._mesh.attach(link)
                    ended(result)
                    await self._carry(link)
                    return
            if result.peer is not None:
                break
        ended(result)

    async def _connect(
        self, stack: contextlib.AsyncExitStack, endpoint: Address, dialled: str
    ) -> tuple[DialResult, GrpcLink | None]:
        stack.enter_context(forks.keep_from_children(remote=endpoint))
        calls = []
        for method in ("Control", "Bulk"):
            channel = grpc.aio.secure_channel(
                rpc.target(endpoint.host, endpoint.port), self._channel_credentials, rpc.CHANNEL_OPTIONS
            )
            await stack.enter_async_context(channel)
            call: grpc.aio.StreamStreamCall[bytes, bytes] = channel.stream_stream(
                f"/{rpc.SERVICE}/{method}"
            )()
            stack.callback(call.cancel)
            calls.append(call)
        control, bulk = calls
        token = secrets.randbits(64)

        async def shake() -> Welcome | None:
            # No exception may leave a task: it would form a cycle, and a call that lives on reconnects.
            with contextlib.suppress(*BROKEN, ProtocolError, asyncio.CancelledError):
                await _write(control, Frame(hello=self._identity.hello(token, dialled)))
                await _write(bulk, Frame(hello=Hello(token=token)))
                return (await _read(control, "welcome")).welcome
            return None

        shaking = asyncio.create_task(shake())
        stack.callback(shaking.cancel)
        await asyncio.wait([shaking], timeout=HANDSHAKE_TIMEOUT)
        if not shaking.done():
            return DialResult(failure=rpc.NO_ANSWER), None
        if (welcome := shaking.result()) is None:
            control.cancel()
            failure = rpc.explain(await control.code(), await control.details())
            return DialResult(failure=failure, refused=failure == rpc.WRONG_SECRET), None
        accepted = welcome.answer == Welcome.ACCEPTED
        return DialResult.of(welcome), GrpcLink(
            welcome.id, control, bulk, self._traffic
        ) if accepted else None

    async def _serve_control(self, _: object, control: Any) -> None:
        with contextlib.suppress(*BROKEN, ProtocolError, asyncio.TimeoutError):
            hello = (await asyncio.wait_for(_read(control, "hello"), HANDSHAKE_TIMEOUT)).hello
            try:
                bulk, released = await asyncio.wait_for(self._bulk_lane(hello.token), HANDSHAKE_TIMEOUT)
            finally:
                self._bulk_lanes.pop(hello.token, None)
            try:
                await self._accept(hello, control, bulk)
            finally:
                released.set()

    async def _accept(self, hello: Hello, control: Lane, bulk: Lane) -> None:
        if objection := self._identity.objection(hello):
            if objection not in self._objections:
                self._objections = dict.fromkeys([*self._objections, objection][-32:])
                log.warning("turned a peer away: %s", objection)
            welcome = Welcome(answer=Welcome.REFUSED, reason=objection)
        else:
            welcome = self._mesh.admit(hello.id, hello.name)
        if welcome.answer != Welcome.ACCEPTED:
            await _write(control, Frame(welcome=welcome))
            return
        link = GrpcLink(hello.id, control, bulk, self._traffic)
        link.send(Frame(welcome=welcome))
        self._on_dialled(hello.dialled)
        self._mesh.attach(link)
        await self._carry(link)

    async def _serve_bulk(self, _: object, bulk: Any) -> None:
        with contextlib.suppress(*BROKEN, ProtocolError, asyncio.TimeoutError):
            token = (await asyncio.wait_for(_read(bulk, "hello"), HANDSHAKE_TIMEOUT)).hello.token
            released, paired = asyncio.Event(), self._bulk_lane(token)
            if paired.done():
                return
            paired.set_result((bulk, released))
            try:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(released.wait(), HANDSHAKE_TIMEOUT)
            finally:
                unclaimed = self._bulk_lanes.pop(token, None)
            if unclaimed is None:
                await released.wait()

    def _bulk_lane(self, token: int) -> asyncio.Future[tuple[Lane, asyncio.Event]]:
        return self._bulk_lanes.setdefault(token, asyncio.get_running_loop().create_future())

    async def _serve_status(self, request: bytes, context: object) -> bytes:
        return StatusReply(json=json.dumps(self._status())).SerializeToString()

    async def _serve_export(self, _: bytes, context: Any) -> None:
        taken: asyncio.Queue[Iterator[memoryview] | str] = asyncio.Queue()
        self.exporter(taken.put_nowait)
        if isinstance(states := await taken.get(), str):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, states)
            return
        size = self._traffic.chunk
        with contextlib.suppress(*BROKEN):
            while (state := await asyncio.to_thread(next, states, None)) is not None:
                for start in range(0, len(state), size):
                    frame = Frame(state_chunk=StateChunk(size=len(state)))
                    message = next(framing.encode(frame, state[start : start + size]))
                    await asyncio.sleep(self._traffic.book(len(message)))
                    await context.write(message)


async def _write(lane: Lane, frame: Frame) -> None:
    await lane.write(next(framing.encode(frame)))


async def _read(lane: Lane, kind: str) -> Frame:
    message = await lane.read()
    parcel = framing.Decoder().feed(message) if isinstance(message, bytes) else None
    if parcel is None or parcel[0].WhichOneof("body") != kind:
        raise ProtocolError(f"it did not send a {kind}")
    return parcel[0]
