"""Questions to a peer from outside the swarm. They need only the secret."""

import contextlib
import json
from collections.abc import Iterator
from concurrent import futures
from typing import Any

from peer.address import Address
from peer.errors import PeerError
from peer.network import framing, rpc
from peer.network.link import BULK_SILENCE
from peer.network.rpc import grpc
from peer.network.tls import Credentials
from peer.wire.peer_pb2 import Frame, ProbeReply, ProbeRequest, StatusReply


class Client:
    def __init__(self, address: Address, credentials: Credentials) -> None:
        self._address = address
        target = rpc.target(address.host, address.port) if address.is_ip else f"dns:///{address}"
        options = [*rpc.CHANNEL_OPTIONS, ("grpc.dns_enable_srv_queries", 0)]
        self._channel = grpc.secure_channel(target, rpc.channel_credentials(credentials), options)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def status(self, timeout: float) -> dict[str, Any]:
        status: dict[str, Any] = json.loads(StatusReply.FromString(self._ask("Status", b"", timeout)).json)
        return status

    def probe(self, request: ProbeRequest, timeout: float) -> ProbeReply:
        return ProbeReply.FromString(self._ask("Probe", request.SerializeToString(), timeout))

    def health(self, service: str, timeout: float) -> bool:
        """Ask the standard health service. "" stands for the peer as a whole."""
        request = rpc.health_pb2.HealthCheckRequest(service=service)
        with self._explaining():
            reply = rpc.health_pb2_grpc.HealthStub(self._channel).Check(request, timeout=timeout)
        return bool(reply.status == reply.SERVING)

    def export(self) -> Iterator[memoryview]:
        """The packed states that make up the peer's model."""
        ask: grpc.UnaryStreamMultiCallable[bytes, bytes] = self._channel.unary_stream(
            f"/{rpc.SERVICE}/Export"
        )
        call, decoder, state = ask(b""), framing.Decoder(), bytearray()
        with self._explaining(), futures.ThreadPoolExecutor(1) as reader:
            try:
                while message := reader.submit(next, call, b"").result(BULK_SILENCE):
                    frame, payload = decoder.feed(message) or (Frame(), b"")
                    state += payload
                    if len(state) >= frame.state_chunk.size:
                        yield memoryview(state)
                        state = bytearray()
            except futures.TimeoutError:
                raise PeerError(f"{self._address}: {rpc.NO_ANSWER}") from None
            finally:
                call.cancel()

    def _ask(self, method: str, request: bytes, timeout: float) -> bytes:
        ask: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(
            f"/{rpc.SERVICE}/{method}"
        )
        with self._explaining():
            return ask(request, timeout=timeout)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise PeerError(f"{self._address}: {rpc.explain(error.code(), error.details())}") from None
