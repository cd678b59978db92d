"""The `peer` command. Each subcommand imports what it needs when it runs, so the light ones start fast."""

import signal
import sys

import typer

from peer.cli import chaos, demo, doctor, export, health, plan, run, secret, simulate, status
from peer.errors import PeerError, UsageError
from peer.text import printable

app = typer.Typer(
    help="PyTorch training across machines, with no coordinator.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo.demo)
app.command()(run.run)
app.command()(status.status)
app.command()(export.export)
app.command()(plan.plan)
app.command()(secret.secret)
app.command()(doctor.doctor)
app.command()(health.health)
app.command()(chaos.chaos)
app.command()(simulate.simulate)


def main() -> None:
    try:
        sys.exit(app(prog_name="peer", standalone_mode=False))
    except PeerError as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except typer.Abort:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if not hasattr(error, "format_message"):  # the mark of the parser's own errors
            raise
        if len(sys.argv) == 1:
            print(error.format_message(), file=sys.stderr)
            sys.exit(2)
        _fail(f"{error.format_message()} (see --help)", 2)


def _fail(message: str, status: int) -> None:
    print(f"peer: error: {printable(message)}", file=sys.stderr)
    sys.exit(status)
