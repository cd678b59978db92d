"""A peer's side of `peer doctor`."""

import asyncio
import os
from typing import Any
from urllib.parse import unquote

from peer import limits
from peer.address import parse_address
from peer.errors import PeerError
from peer.network.discovery import resolve
from peer.network.handshake import Identity
from peer.wire.peer_pb2 import ProbeReply, ProbeRequest

DIAL_BACK_TIMEOUT = 3.0
MOST_PADDING = 8 * limits.MIB


def why(error: BaseException) -> str:
    """A failed TCP connection, in a few words."""
    if isinstance(error, TimeoutError | asyncio.TimeoutError):
        return "timed out"
    return os.strerror(error.errno).lower() if isinstance(error, OSError) and error.errno else str(error)


async def serve_probe(identity: Identity, message: bytes, context: Any) -> bytes:
    request = ProbeRequest.FromString(message)
    reply = ProbeReply(padding=bytes(min(request.reply_padding, MOST_PADDING)))
    if request.describe:
        reply.hello.CopyFrom(identity.hello(0, ""))
    if request.dial_back:
        caller = unquote(context.peer()).partition(":")[2].rpartition(":")[0]  # from "ipv4:host:port"
        reply.dialled_back = (caller if request.dial_back.startswith(":") else "") + request.dial_back
        try:
            await asyncio.wait_for(_knock(reply.dialled_back), DIAL_BACK_TIMEOUT)
        except (OSError, PeerError, asyncio.TimeoutError) as error:
            reply.dial_back_failure = why(error)
    return reply.SerializeToString()


async def _knock(address: str) -> None:
    target = (await resolve(parse_address(address)))[0]
    _, writer = await asyncio.open_connection(target.host, target.port)
    writer.close()
