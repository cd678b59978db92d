"""gRPC as this project uses it. Import grpc from here, so that its environment is set first."""

import logging
import os
from typing import Any

from peer import limits
from peer.network.tls import SERVER_NAME, Credentials

# gRPC's fork handlers can abort forked DataLoader workers, and its log repeats what we report better.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc as grpc
from grpc_health.v1 import health as health
from grpc_health.v1 import health_pb2 as health_pb2
from grpc_health.v1 import health_pb2_grpc as health_pb2_grpc

# Stopping the server while a handshake is open is routine.
logging.getLogger("grpc._cython.cygrpc").addFilter(lambda record: "due to server stop" not in str(record.msg))

SERVICE = "peer.Peer"
TRAINING_SERVICE = "peer.Training"  # for the health service: serving once the peer holds the run's state

_BOTH_ENDS: list[tuple[str, Any]] = [
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    ("grpc.max_send_message_length", limits.MESSAGE_BYTES),
]
SERVER_OPTIONS = [*_BOTH_ENDS, ("grpc.so_reuseport", 0)]
CHANNEL_OPTIONS = [
    *_BOTH_ENDS,
    ("grpc.ssl_target_name_override", SERVER_NAME),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),  # or the two lanes of a link would share a connection
]


def dial_through(proxy: str) -> None:
    """Send this process's dials through an HTTP CONNECT proxy. The chaos lab shapes links that way."""
    CHANNEL_OPTIONS.remove(("grpc.enable_http_proxy", 0))
    CHANNEL_OPTIONS.append(("grpc.http_proxy", proxy))


def server_credentials(credentials: Credentials) -> grpc.ServerCredentials:
    pair = (credentials.key, credentials.certificate)
    return grpc.ssl_server_credentials([pair], credentials.authority, require_client_auth=True)


def channel_credentials(credentials: Credentials) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(credentials.authority, credentials.key, credentials.certificate)


def target(host: str, port: int) -> str:
    """An IP address in the form that bypasses gRPC's resolver and its long back-off."""
    return f"ipv6:[{host}]:{port}" if ":" in host else f"ipv4:{host}:{port}"


WRONG_SECRET = "it has a different secret (copy one machine's `peer secret` to the others)"
NO_ANSWER = "it did not answer in time (is the host up, and the port open in its firewall?)"


def explain(code: grpc.StatusCode, details: str | None) -> str:
    """Why a connection failed, in a user's terms."""
    if code is grpc.StatusCode.FAILED_PRECONDITION:  # the peer's own words
        return details or ""
    text = (details or "").lower()
    if "certificate" in text or "verif" in text:
        return WRONG_SECRET
    if "refused" in text:
        return "connection refused (nothing listens there)"
    if code is grpc.StatusCode.DEADLINE_EXCEEDED or "timed out" in text or "timeout" in text:
        return NO_ANSWER
    if "unreachable" in text or "no route" in text:
        return "there is no route to it"
    if code is grpc.StatusCode.UNIMPLEMENTED or "wrong_version_number" in text:
        return "what listens there is not a peer"
    return "the connection was cut"
