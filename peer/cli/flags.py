"""Flags for the settings, made from their one definition."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

from peer.settings import Settings

Command = TypeVar("Command", bound=Callable[..., Any])

Json = Annotated[bool, typer.Option("--json", help="End with one line of JSON on stdout.")]


def with_settings(*only: str) -> Callable[[Command], Command]:
    """Give a command that takes `**settings` a flag for each setting, or for those named."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind is not inspect.Parameter.VAR_KEYWORD]
        # No flag for the secret: command lines leak.
        names = only or [name for name in Settings.model_fields if name != "secret"]
        command.__signature__ = signature.replace(parameters=[*own, *map(_parameter, names)])  # type: ignore[attr-defined]
        return command

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    field, flag = Settings.model_fields[name], name.replace("_", "-")
    if field.annotation is bool:
        kind: Any = bool | None
        option = typer.Option(None, f"--{flag}/--no-{flag}", help=field.description, show_default=False)
    elif name == "peers":
        kind, option = list[str] | None, typer.Option(None, "--peers", help=field.description, metavar="TEXT")
    else:
        kind, option = str | None, typer.Option(None, f"--{flag}", help=field.description, metavar="VALUE")
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind)
