"""The user's own code, named as file.py:name or module:name."""

import importlib
import runpy
import sys
from pathlib import Path
from typing import Any

from peer.errors import UsageError


def split_spec(spec: str, what: str, built_in: dict[str, str]) -> tuple[str, str]:
    """Check the form, without importing anything."""
    source, _, name = built_in.get(spec, spec).rpartition(":")
    if not source or not name.isidentifier():
        raise UsageError(f"unknown {what} {spec!r}: give {', '.join(built_in)}, file.py:name or module:name")
    if source.endswith(".py") and not Path(source).is_file():
        raise UsageError(f"{what} file {source} does not exist")
    return source, name


def load(spec: str, what: str, built_in: dict[str, str]) -> Any:
    source, name = split_spec(spec, what, built_in)
    if source.endswith(".py"):
        sys.path.insert(0, str(Path(source).resolve().parent))  # as when Python runs a script
        namespace = runpy.run_path(source, run_name=Path(source).stem)
    else:
        sys.path.append(str(Path.cwd()))
        try:
            namespace = vars(importlib.import_module(source))
        except ModuleNotFoundError as error:
            raise UsageError(f"{what} {spec}: {error}") from None
    if not callable(namespace.get(name)):
        raise UsageError(f"{what} {spec}: {source} has no {name}")
    return namespace[name]
