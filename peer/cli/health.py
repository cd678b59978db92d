"""`peer health`."""

from typing import Annotated, Any

import typer

from peer.address import parse_address
from peer.cli.flags import with_settings
from peer.errors import PeerError
from peer.network.secret import load_secret
from peer.settings import load_settings

TIMEOUT = 5.0


@with_settings("secret_file")
def health(
    address: Annotated[str, typer.Argument(help="The peer to ask.")] = "127.0.0.1",
    training: Annotated[bool, typer.Option("--training", help="It must also hold the run's state.")] = False,
    **keywords: Any,
) -> None:
    """Ask a peer's gRPC health service. Exit status 0 if it is serving."""
    from peer.network import rpc
    from peer.network.client import Client
    from peer.network.tls import derive_credentials

    with Client(parse_address(address), derive_credentials(load_secret(load_settings(keywords)))) as client:
        if not client.health(rpc.TRAINING_SERVICE if training else "", TIMEOUT):
            raise PeerError(f"{address} is up, but not serving")
    print("serving")
