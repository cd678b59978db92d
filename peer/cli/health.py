"""`peer health`."""

from typing import Annotated, Any

import typer

from peer.address import DEFAULT_PORT, Address, Listen, parse_address
from peer.cli.flags import with_settings
from peer.errors import PeerError, UsageError
from peer.network.secret import load_secret
from peer.settings import load_settings

TIMEOUT = 5.0


@with_settings("secret_file")
def health(
    address: Annotated[
        str | None, typer.Argument(help="The peer to ask. Default: this machine, at the `listen` setting.")
    ] = None,
    training: Annotated[bool, typer.Option("--training", help="It must also hold the run's state.")] = False,
    **keywords: Any,
) -> None:
    """Ask a peer's gRPC health service. Exit status 0 if it is serving."""
    settings = load_settings(keywords)
    target = _own_address(settings.listen) if address is None else parse_address(address)

    from peer.network import rpc
    from peer.network.client import Client
    from peer.network.tls import derive_credentials

    with Client(target, derive_credentials(load_secret(settings))) as client:
        if not client.health(rpc.TRAINING_SERVICE if training else "", TIMEOUT):
            raise PeerError(f"{target} is up, but not {'training' if training else 'serving'}")
    print("serving")


def _own_address(listen: Listen) -> Address:
    """A probe shares the peer's settings, so it never asks another peer that happens to run here."""
    if listen.port == 0:
        raise UsageError("listen has port 0, which could be any: give the peer's address")
    host = "127.0.0.1" if Address(listen.host, 0).is_wildcard else listen.host
    return Address(host, listen.port or DEFAULT_PORT)
