"""Sequences as JSON files, which keep every bit."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from peer.errors import UsageError
from peer.graphs.mixing import Mixing, check_room

FORMAT, VERSION = "peer-sequence", 1
MOST_FILE_BYTES = 64 << 20


def save_sequence(mixing: Mixing, path: str | Path) -> None:
    """Each round is a list of its non-zero entries, as [receiver, sender, weight]."""
    rounds = [[[int(i), int(j), float(a[i, j])] for i, j in np.argwhere(a)] for a in mixing.matrices]
    head = {"format": FORMAT, "version": VERSION, "size": mixing.size, "epsilon": mixing.epsilon}
    try:
        Path(path).expanduser().write_text(json.dumps({**head, "rounds": rounds}) + "\n")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def load_sequence(path: str | Path) -> Mixing:
    """Refuses a file whose rounds do not have the epsilon that it states."""
    try:
        file = Path(path).expanduser()
        if not file.is_file() or file.stat().st_size > MOST_FILE_BYTES:
            raise UsageError(f"sequence {str(path)!r} is not exact, learned, or a file of at most 64 MiB")
        saved = json.loads(file.read_bytes())
        if (saved["format"], saved["version"]) != (FORMAT, VERSION):
            raise UsageError(f"{path} is not version {VERSION} of the {FORMAT} format; save it again")
        mixing, claimed = _parse(saved["size"], saved["rounds"]), float(saved["epsilon"])
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, OverflowError, RuntimeError):
        raise UsageError(f"{path} is not a saved sequence; make one with `peer plan --save`") from None
    if not abs(mixing.epsilon - claimed) < 1e-6:
        raise UsageError(f"{path} states epsilon {claimed:.3g} but has {mixing.epsilon:.3g}; save it again")
    return mixing


def _parse(n: int, rounds: list[Any]) -> Mixing:
    if n < 1 or not rounds:
        raise ValueError
    check_room(n, len(rounds))
    matrices = np.zeros((len(rounds), n, n))
    for matrix, entries in zip(matrices, rounds, strict=True):
        for i, j, weight in entries:
            if not (type(i) is type(j) is int and 0 <= i < n and 0 <= j < n and math.isfinite(weight)):
                raise ValueError
            matrix[i, j] = weight
    return Mixing(tuple(matrices), "saved sequence")
