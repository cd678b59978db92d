"""Asking a peer for its status. That needs only the secret."""

import json
from typing import Any

from peer.address import Address
from peer.errors import PeerError
from peer.network import rpc
from peer.network.rpc import grpc
from peer.network.tls import Credentials
from peer.wire.peer_pb2 import StatusReply


class StatusClient:
    def __init__(self, address: Address, credentials: Credentials) -> None:
        self._address = address
        target = rpc.target(address.host, address.port) if address.is_ip else f"dns:///{address}"
        options = [*rpc.CHANNEL_OPTIONS, ("grpc.dns_enable_srv_queries", 0)]
        self._channel = grpc.secure_channel(target, rpc.channel_credentials(credentials), options)

    def __enter__(self) -> "StatusClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def status(self, timeout: float) -> dict[str, Any]:
        ask: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(f"/{rpc.SERVICE}/Status")
        try:
            reply = ask(b"", timeout=timeout)
        except grpc.RpcError as error:
            raise PeerError(f"{self._address}: {rpc.explain(error.code(), error.details())}") from None
        status: dict[str, Any] = json.loads(StatusReply.FromString(reply).json)
        return status
