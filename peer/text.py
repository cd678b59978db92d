"""Text for people: log lines and figures."""

import logging
from collections.abc import Iterable, Mapping
from itertools import zip_longest

log = logging.getLogger("peer")


def printable(text: str) -> str:
    """Escape what a terminal would act on. Names come from other machines."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def listing(names: Iterable[str], most: int = 6) -> str:
    ordered = sorted(names)
    rest = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return ", ".join(ordered[:most]) + rest


def first_difference(ours: Iterable[str], theirs: Iterable[str]) -> tuple[str, str] | None:
    pairs = zip_longest(ours, theirs, fillvalue="nothing more")
    return next((pair for pair in pairs if pair[0] != pair[1]), None)


def byte_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def describe_metrics(metrics: Mapping[str, float | None]) -> str:
    return ", ".join(
        f"{name} {'NaN' if value is None else f'{value:.4g}'}" for name, value in metrics.items()
    )


def _escape_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), None
    return True


def show_log(style: str = "text") -> None:
    """Send our few lines to stderr, unless the program has set up logging itself."""
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("peer: %(message)s"))
        log.addHandler(handler)
        log.setLevel(log.level or logging.INFO)
        log.propagate = False


log.addFilter(_escape_record)
