"""The form of a lockstep algorithm. The daemon and the simulator run the same subclass."""

from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

Vector = Any  # a flat torch tensor; a NumPy array where the figures are drawn


@dataclass(frozen=True)
class Parameter:
    part: slice  # of the flat vectors
    shape: Sequence[int]
    lr: float
    weight_decay: float


class Seat(Protocol):
    """One peer's model. Reading gives a copy, and assigning writes it back."""

    weights: Vector
    gradient: Vector
    size: int  # of the parameters; the float buffers follow them
    statistics_size: int
    device: Any

    @property
    def lock(self) -> AbstractContextManager[object]:
        """Hold it while changing the algorithm's state, so that no joiner copies half of the change."""

    @property
    def parameters(self) -> Sequence[Parameter]: ...

    def read(self, part: slice) -> Vector: ...

    def add(self, start: int, values: Vector, factor: float) -> None: ...

    @property
    def share(self) -> float:
        """This peer's `weight` over the mean of all."""


@dataclass(frozen=True)
class Mix:
    """Awaited by an algorithm, and answered by whatever runs it, with the mixed values as a tuple."""

    values: tuple[Any, ...]
    again: bool

    def __await__(self) -> Generator["Mix", tuple[Any, ...], Any]:
        mixed = yield self
        return mixed[0] if len(mixed) == 1 else mixed


class Algorithm:
    """Override any of `restart`, `before_step` and `after_step`. All peers must mix in the same order."""

    # Whether to take column-stochastic matrices and one-way edges, which keep the sum but not a consensus.
    directed: ClassVar[bool] = False
    # Whether the algorithm applies `peer.share` itself. Otherwise it scales the learning rate.
    applies_share: ClassVar[bool] = False
    # Whether the optimizer should leave the weights alone.
    replaces_update: ClassVar[bool] = False

    def __init__(self, local_steps: int = 1) -> None:
        self.local_steps = local_steps
        self.steps = 0  # since the last restart; during `after_step`, the step just taken is counted

    def restart(self) -> None:
        """Called before the first step, and on every peer whenever the graph has changed."""

    def state_dict(self) -> dict[str, Any]:
        """What goes into checkpoints, and to joiners."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The weights have been replaced. `state` is empty if they come from another algorithm."""

    async def before_step(self, peer: Seat) -> None:
        """The gradient is ready, and the optimizer has yet to use it."""

    async def after_step(self, peer: Seat) -> None:
        """The optimizer has changed the weights."""

    def mix(self, *values: Vector | float, again: bool = False) -> Mix:
        """Await this for one round with the neighbours, under the sequence's next matrix.

        With `again`, the previous round's matrix is used once more.
        """
        return Mix(values, again)
