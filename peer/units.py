"""Durations and bandwidths, as users write them."""

import math
import re

from peer.errors import UsageError

_NUMBER = r"((?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?)\s*"
_SECONDS = {"": 1, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_DURATION = re.compile(_NUMBER + f"({'|'.join(_SECONDS)})", re.IGNORECASE | re.ASCII)
_BANDWIDTH = re.compile(
    _NUMBER + f"({'|'.join(_PREFIXES)})(bits?|bytes?|b)(/s|/sec|ps|)", re.IGNORECASE | re.ASCII
)


def parse_duration(text: str | float) -> float:
    """Seconds, 0 or more, from `250ms`, `60s`, `5m`, `1h` or a number of seconds."""
    match = _DURATION.fullmatch(str(text).strip())
    if match and math.isfinite(seconds := float(match[1]) * _SECONDS[match[2].lower()]):
        return seconds
    raise UsageError(f"{text!r} is not a duration; write it like 250ms, 60s, 5m or 1h")


def parse_bandwidth(text: str) -> float:
    """Bytes a second, from `50Mbit/s`, `50 Mbps`, `6MB/s` and the like."""
    advice = "write it like 50Mbit/s or 6MB/s"
    match = _BANDWIDTH.fullmatch(str(text).strip())
    if not match:
        raise UsageError(f"{text!r} is not a bandwidth with a unit; {advice}")
    number, prefix, unit, per = match.groups()
    # Only case tells bits from bytes, and these spellings show that the writer ignored it.
    if ((prefix, unit) in (("m", "b"), ("g", "b")) and per != "ps") or (unit, per) == ("B", "PS"):
        raise UsageError(f"{text!r} could be bits or bytes; {advice}")
    in_bytes = unit == "B" or unit.lower().startswith("byte")
    rate = float(number) * _PREFIXES[prefix.lower()] / (1 if in_bytes else 8)
    if not 0 < rate < math.inf:
        raise UsageError(f"{text!r} must be above 0 and finite")
    return rate
