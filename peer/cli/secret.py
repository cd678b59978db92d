"""`peer secret`."""

from typing import Annotated, Any

import typer

from peer.cli.flags import with_settings
from peer.errors import UsageError
from peer.network.secret import load_secret, new_secret
from peer.settings import load_settings


@with_settings("secret_file")
def secret(
    action: Annotated[
        str | None, typer.Argument(metavar="[new]", help="Make one, and store nothing.")
    ] = None,
    **keywords: Any,
) -> None:
    """Print this machine's secret, to copy to the others."""
    if action not in (None, "new"):
        raise UsageError("give `peer secret` or `peer secret new`")  # what was typed may be a secret
    print(new_secret() if action else load_secret(load_settings(keywords)))
