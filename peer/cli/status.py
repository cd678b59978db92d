"""`peer status`."""

import json
from typing import Annotated, Any

import typer

from peer.address import parse_address
from peer.cli.flags import Json, with_settings
from peer.errors import PeerError
from peer.network import local_peers
from peer.network.secret import load_secret
from peer.settings import Settings, load_settings
from peer.text import byte_size, describe_metrics, printable

TIMEOUT = 5.0
LOCAL_TIMEOUT = 2.0


@with_settings("run", "secret_file")
def status(
    address: Annotated[
        str | None, typer.Argument(help="Any member. Default: a peer on this machine.")
    ] = None,
    as_json: Json = False,
    **keywords: Any,
) -> None:
    """Show the swarm as one of its members sees it."""
    report = _ask(address, load_settings(keywords))
    if as_json:
        print(json.dumps(report))
    else:
        _show(report)


def _ask(address: str | None, settings: Settings) -> dict[str, Any]:
    candidates = [parse_address(address)] if address is not None else local_peers.addresses()

    from peer.network.client import Client
    from peer.network.tls import derive_credentials

    credentials = derive_credentials(load_secret(settings))
    failure = PeerError("no peer is running on this machine; give the address of one")
    for candidate in candidates:
        try:
            with Client(candidate, credentials) as client:
                report = client.status(TIMEOUT if address else LOCAL_TIMEOUT)
            if address or settings.run in (None, report["run"]):
                return report
            failure = PeerError(f"no peer of run '{settings.run}' is running on this machine")
        except PeerError as error:
            if address is None and "connection refused" in str(error):
                local_peers.forget(candidate)
            else:
                failure = error
    raise failure


def _show(report: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    title = f"run '{report['run']}', as {report['name']} sees it"
    if report["spectral_gap"] is not None:
        title += f"; spectral gap {report['spectral_gap']:.3g}"
    table = Table("peer", "address", "role", "step", "sent", "received", "disagreement", "metrics", box=None)
    for column in table.columns:
        column.overflow = "fold"
    for member in report["members"]:
        traffic = map(byte_size, (member["bytes_sent"], member["bytes_received"]))
        cells = [member["name"], member["address"] or "dials out", member["role"], member["step"], *traffic]
        cells.append("" if member["disagreement"] is None else f"{member['disagreement']:.2g}")
        table.add_row(*(Text(printable(str(cell))) for cell in [*cells, describe_metrics(member["metrics"])]))
    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(Text(printable(title)), table)
