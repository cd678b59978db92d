"""Text for people: log lines and figures."""

import json
import logging
from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from itertools import zip_longest

log = logging.getLogger("peer")


def printable(text: str) -> str:
    """Escape what a terminal would act on. Names come from other machines."""
    if text.isprintable():
        return text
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
    if record.exc_info:
        lines = logging.Formatter().formatException(record.exc_info).split("\n")
        record.exc_text = "\n".join(map(printable, lines))
    return True


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        return json.dumps(line | {"exception": record.exc_text} if record.exc_text else line)


def show_log(style: str = "text") -> None:
    """Send our few lines to stderr, unless the program has set up logging itself.

    JSON was asked for by name, so it gives way only to a handler on our own logger.
    """
    if not (log.handlers if style == "json" else log.hasHandlers()):
        handler = logging.StreamHandler()
        handler.name = log.name
        handler.setFormatter(logging.Formatter("peer: %(message)s"))
        log.addHandler(handler)
        log.setLevel(log.level or logging.INFO)
        log.propagate = False
    for ours in log.handlers:
        if style == "json" and ours.name == log.name:
            ours.setFormatter(_JsonLines())


log.addFilter(_escape_record)
