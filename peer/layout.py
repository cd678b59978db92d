"""The graph that the settings ask for, fitted to whoever is live. Places go in order of name."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

import numpy as np

from peer.address import DEFAULT_PORT, Address
from peer.errors import UsageError
from peer.graphs import Mixing, build_mixing, fitting_mixing, load_sequence
from peer.network.interfaces import interfaces
from peer.network.peer_file import PeerEntry, read_peer_file
from peer.settings import Settings

BY_PEERS = "learned-by-peers"
COMPUTED_SEQUENCES = (None, "exact", "learned", BY_PEERS)


class Layout:
    def __init__(self, settings: Settings, directed: bool = False, training: bool = False) -> None:
        self.settings = settings
        self.directed = directed
        self.entries = _named_entries(settings) if settings.topology == "file" else []
        self._options: dict[str, Any] = {
            "weights": settings.mixing_weights,
            "sequence": "learned" if settings.sequence == BY_PEERS else settings.sequence,
            "tau": settings.tau,
            "epsilon": settings.epsilon,
            "directed": directed,
            "dtype": np.float32 if training else np.float64,
            "for_training": training,
        }
        self._last: tuple[object, Mixing] | None = None
        if settings.sequence == BY_PEERS and (directed or settings.epsilon is not None):
            raise UsageError(f"sequence={BY_PEERS} needs two-way edges, and takes no epsilon")
        saved = None if settings.sequence in COMPUTED_SEQUENCES else load_sequence(str(settings.sequence))
        self._saved_digest = saved and _digest([matrix.tobytes() for matrix in saved.matrices])
        names = [str(entry.name) for entry in self.entries]
        size = settings.min_peers if settings.min_peers > 1 or saved is None else saved.size
        if names or size > 1:
            self.check(names or [str(place) for place in range(size)])

    def check(self, names: Sequence[str]) -> None:
        """Refuse a graph that cannot work for these peers, with the reason."""
        try:
            build_mixing(
                self.settings.topology, len(names), edges=self._edges(sorted(names)), **self._options
            )
        except UsageError as error:
            places = f" (peers in order: {', '.join(sorted(names)[:12])})" if self.entries else ""
            raise UsageError(
                f"topology={self.settings.topology} on {len(names)} peers: {error}{places}"
            ) from None

    def describe(self) -> str:
        """Equal on peers that can share a graph; empty for the default."""
        defaults = Settings.model_fields
        names = ("topology", "mixing_weights", "sequence", "tau", "epsilon")
        values = {
            name: value for name in names if (value := getattr(self.settings, name)) != defaults[name].default
        }
        if self._saved_digest:
            values["sequence"] = f"file {self._saved_digest}"
        if self.entries:
            edges = self._edges(sorted(str(entry.name) for entry in self.entries)) or []
            values["edges"] = _digest(
                sorted({edge if self.directed else tuple(sorted(edge)) for edge in edges})
            )
        return " ".join(f"{name}={value}" for name, value in values.items())

    def completed_settings(self) -> Settings:
        """With what the peer file decides under topology=file: this peer's name, and how many to wait for."""
        waits = self.entries and "min_peers" not in self.settings.model_fields_set
        least = len(self.entries) if waits else self.settings.min_peers
        return self.settings.model_copy(update={"name": self._own_name(), "min_peers": least})

    def _own_name(self) -> str | None:
        """Under topology=file a peer is the line that has its name, or else its address."""
        settings, names = self.settings, [entry.name for entry in self.entries]
        if not self.entries or settings.name in names:
            return settings.name
        listen = settings.listen
        everywhere = [host for interface in interfaces() for host in interface]
        hosts = everywhere if Address(listen.host, 0).is_wildcard else [listen.host]
        own = {settings.advertise, *(Address(host, listen.port or DEFAULT_PORT) for host in hosts)}
        own |= {Address("localhost", listen.port or DEFAULT_PORT)} if "127.0.0.1" in hosts else set()
        matches = [entry.name for entry in self.entries if entry.address in own]
        if settings.name is not None or len(matches) != 1:
            raise UsageError(
                f"name: with topology=file, give this peer one of the names in {settings.peers_file}"
            )
        return matches[0]

    def neighbours(self, names: Sequence[str], place: int) -> list[int]:
        """Of the graph alone, which is quick to find."""
        mixing = fitting_mixing(
            self.settings.topology, len(names), edges=self._edges(names), directed=self.directed
        )
        return mixing.neighbours(place)

    def mixing(self, names: Sequence[str], links: Sequence[tuple[int, int]] | None = None) -> Mixing:
        """With `links`, plain weights on those instead: for when an edge of the topology cannot be had."""
        key = (len(names), links, self._edges(names))
        if self._last is None or self._last[0] != key:
            if links is None:
                mixing = fitting_mixing(self.settings.topology, len(names), edges=key[2], **self._options)
            else:
                mixing = fitting_mixing("file", len(names), edges=links)
                mixing = Mixing(mixing.matrices, "the links that can be made, metropolis weights")
            self._last = (key, mixing)
        return self._last[1]

    def _edges(self, names: Sequence[str]) -> list[tuple[int, int]] | None:
        if not self.entries:
            return None
        place = {name: index for index, name in enumerate(names)}
        pairs = [(entry.name, other) for entry in self.entries for other in entry.edges]
        return [
            (place[one], place[other])
            for one, other in pairs
            if one is not None and one in place and other in place
        ]


def _named_entries(settings: Settings) -> list[PeerEntry]:
    if settings.peers_file is None:
        raise UsageError("topology=file needs peers_file, with lines such as `a host-a:7654 -> b, c`")
    entries = read_peer_file(settings.peers_file)
    if not entries:
        raise UsageError(f"topology=file: {settings.peers_file} lists no peers")
    if line := next((entry.line for entry in entries if entry.name is None), None):
        raise UsageError(f"{settings.peers_file}, line {line}: with topology=file every peer needs a name")
    return entries


def _digest(content: object) -> str:
    return blake2b(repr(content).encode(), digest_size=4).hexdigest()
