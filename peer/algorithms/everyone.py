"""The form of an algorithm whose rounds take in all peers at once, and give each the same bits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from peer.algorithms.base import Algorithm

NOTHING = torch.empty(0)


@dataclass(frozen=True)
class Offer:
    """One peer's part in a round."""

    # Names the state that all peers are meant to have in common. Where versions differ, it is averaged.
    version: bytes
    weight: float = 1.0
    values: Tensor = NOTHING  # averaged in `codec`
    codec: str = "none"
    exact: Tensor = NOTHING  # averaged as they are
    rows: bytes = b""  # gathered; of one length on all peers


@dataclass(frozen=True)
class Outcome:
    version: bytes  # of the common state, once this outcome has been applied to it
    values: Tensor
    exact: Tensor
    rows: Sequence[bytes]  # in one order on all peers
    common: Sequence[Tensor] | None  # its mean, if the versions differed


Common = Callable[[], Sequence[Tensor]]  # gives copies of the state that the offer's version names


class Everyone(Protocol):
    @property
    def waiting_in(self) -> int:
        """The number of the round in which others wait for this peer; -1 if there is none."""

    async def begin(self, number: int, offer: Offer) -> None:
        """Enter a round. It goes on in the background until `end`."""

    async def end(self, common: Common) -> Outcome | None:
        """Wait for the round. None if it went on without this peer, or came to nothing."""


class GlobalAlgorithm(Algorithm):
    applies_share = True
    everyone: Everyone
    grace: float | None = None  # seconds after which a round closes without those that are not ready
