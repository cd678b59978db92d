"""`peer export`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from peer.address import parse_address
from peer.cli.flags import Json, with_settings
from peer.errors import UsageError
from peer.network.secret import load_secret
from peer.settings import load_settings
from peer.text import byte_size, listing, log, printable, show_log

TIMEOUT = 5.0


@with_settings("secret_file")
def export(
    source: Annotated[str, typer.Argument(help="A live peer's address, a state_dir, or a checkpoint.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path(
        "model.safetensors"
    ),
    as_json: Json = False,
    **keywords: Any,
) -> None:
    """Write the model as safetensors, under its state_dict names. A live run goes on undisturbed."""
    if output.is_dir() or not output.parent.is_dir():
        raise UsageError(f"--output: {output} should be a file in a folder that exists")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (it leaves an unknown ~user as it is)
    if not path.exists() and ("/" in source or os.sep in source):
        raise UsageError(f"there is no state_dir or checkpoint at {source}")
    if path.exists():
        from peer.training.export import Model

        model = Model.stored(path)
    else:
        from peer.network.client import Client
        from peer.network.tls import derive_credentials

        with Client(
            parse_address(source), derive_credentials(load_secret(load_settings(keywords)))
        ) as client:
            client.status(TIMEOUT)  # a wrong address is refused before torch takes its seconds to load

            from peer.training.export import Model
            from peer.training.state import State

            model = Model.of(map(State.unpack, client.export()))
    model.write(output)
    if model.missing:
        show_log()
        log.warning(
            "the frozen weights are too large to be stored, so load with strict=False, or export from a live "
            "peer; left out: %s",
            listing(model.missing),
        )
    size = output.stat().st_size
    facts = {"output": str(output), "step": model.step, "tensors": len(model.tensors), "bytes": size}
    line = f"wrote step {model.step} to {output}: {len(model.tensors)} tensors, {byte_size(size)}"
    print(json.dumps({**facts, "missing": model.missing}) if as_json else printable(line))
