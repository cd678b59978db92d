"""The peer file: one `[name] address [-> name, ...]` a line, with `#` comments."""

import re
from dataclasses import dataclass
from pathlib import Path

from peer.address import Address, parse_address
from peer.errors import UsageError
from peer.settings import read_file

# No dots or colons, so that an address is never taken for a name.
_NAME = re.compile(r"\w[\w-]{0,127}")
_FORM = "write one peer a line, as `address`, `name address` or `name address -> name, name`"


@dataclass(frozen=True)
class PeerEntry:
    address: Address
    name: str | None
    edges: tuple[str, ...]
    line: int


def read_peer_file(path: str | Path) -> list[PeerEntry]:
    """The file's peers in order, each once. Raises UsageError with the file and line."""
    first_lines: dict[Address, int] = {}
    names: dict[Address, str] = {}
    owners: dict[str, Address] = {}
    edges: dict[Address, dict[str, int]] = {}  # each edge with its line
    for line, text in enumerate(read_file(Path(path), "peer file").split("\n"), 1):
        if not (text := text.partition("#")[0].strip().rstrip(",")):
            continue
        try:
            name, address, targets = _parse_line(text)
            if name and owners.setdefault(name, address) != address:
                raise UsageError(f"{name!r} is already {owners[name]}, on line {first_lines[owners[name]]}")
            if name and names.setdefault(address, name) != name:
                raise UsageError(f"{address} already has the name {names[address]!r}")
        except UsageError as error:
            raise UsageError(f"{path}, line {line}: {error}") from None
        first_lines.setdefault(address, line)
        edges.setdefault(address, {}).update(dict.fromkeys(targets, line))
    for address, lines in edges.items():
        for target, line in lines.items():
            if target not in owners:
                raise UsageError(f"{path}, line {line}: edge to {target[:80]!r}, but no peer has that name")
            if owners[target] == address:
                raise UsageError(f"{path}, line {line}: edge from {target!r} to itself")
    return [PeerEntry(at, names.get(at), tuple(edges[at]), line) for at, line in first_lines.items()]


def _parse_line(text: str) -> tuple[str | None, Address, list[str]]:
    head, arrow, tail = text.partition("->")
    words, targets = head.split(), tail.replace(",", " ").split()
    if not 1 <= len(words) <= 2 or "," in head or (arrow and not targets):
        raise UsageError(_FORM)
    if len(words) == 1:
        return None, parse_address(words[0]), targets
    name, place = words
    if place.isdigit():
        raise UsageError("write the port after a colon, as host:port")
    if not _NAME.fullmatch(name) or name.lower() == "localhost":
        raise UsageError(f"{name[:80]!r} is not a name (letters, digits, '-' and '_'); {_FORM}")
    address = parse_address(place)
    if _NAME.fullmatch(place):
        raise UsageError(
            f"{name!r} and {place!r} could be two hosts; give each a line, or write `{name} {address}`"
        )
    return name, address, targets
