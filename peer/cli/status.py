"""`peer status`."""

import contextlib
import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from peer.address import Address, parse_address
from peer.cli.flags import Json, with_settings
from peer.errors import PeerError
from peer.network import local_peers
from peer.network.secret import load_secret
from peer.settings import Settings, load_settings
from peer.text import byte_size, describe_metrics, printable

if TYPE_CHECKING:
    from rich.console import Console

    from peer.network.tls import Credentials

TIMEOUT = 5.0
LOCAL_TIMEOUT = 2.0


@with_settings("run", "secret_file")
def status(
    address: Annotated[
        str | None, typer.Argument(help="Any member. Default: a peer on this machine.")
    ] = None,
    as_json: Json = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep it current until Ctrl-C. With --json, a line a refresh.")
    ] = False,
    **keywords: Any,
) -> None:
    """Show the swarm as one of its members sees it."""
    settings = load_settings(keywords)
    given = None if address is None else parse_address(address)

    from peer.network.tls import derive_credentials

    credentials = derive_credentials(load_secret(settings))
    answered, report = _ask(given, settings, credentials)
    if watch:
        from peer.cli.watch import draw, follow, print_lines

        reports = follow(answered, report, credentials)
        with contextlib.suppress(KeyboardInterrupt):  # the usual way out
            print_lines(reports) if as_json else draw(reports, _console())
    elif as_json:
        print(json.dumps(report))
    else:
        _show(report)


def _ask(
    address: Address | None, settings: Settings, credentials: "Credentials"
) -> tuple[Address, dict[str, Any]]:
    from peer.network.client import Client

    failure = PeerError("no peer is running on this machine; give the address of one")
    for candidate in [address] if address else local_peers.addresses():
        try:
            with Client(candidate, credentials) as client:
                report = client.status(TIMEOUT if address else LOCAL_TIMEOUT)
            if address or settings.run in (None, report["run"]):
                return candidate, report
            failure = PeerError(f"no peer of run '{settings.run}' is running on this machine")
        except PeerError as error:
            if address is None and "connection refused" in str(error):
                local_peers.forget(candidate)
            else:
                failure = error
    raise failure


def _console() -> "Console":
    from rich.console import Console

    console = Console()
    if not console.is_terminal:
        console.width = 200
    return console


def _show(report: dict[str, Any]) -> None:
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
    _console().print(Text(printable(title)), table)
