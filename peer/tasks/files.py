"""Finding a task's files."""

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from peer.errors import UsageError


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"--data: cannot read {error.filename or path}: {error.strerror or error}") from None


def visible(folder: Path) -> list[Path]:
    """A folder's entries that are not hidden, in the same order on every machine."""
    with reading(folder):
        entries = [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    return sorted(entries, key=lambda path: os.fsencode(path.name))


def files_under(folder: Path, skip: Collection[str] = (), above: Collection[Path] = ()) -> Iterator[Path]:
    """The plain files at any depth. Links are followed, except back to a folder `above`."""
    if (real := folder.resolve()) in above:
        return
    for path in visible(folder):
        with reading(path):
            if path.is_dir() and path.name not in skip:
                yield from files_under(path, skip, {*above, real})
            elif path.is_file():
                yield path
