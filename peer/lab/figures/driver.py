"""Runs a lockstep `Algorithm` on NumPy arrays, with a matrix product in place of the network."""

import itertools
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from peer.algorithms.base import Algorithm, Mix
from peer.errors import UsageError
from peer.graphs import Mixing
from peer.tasks.logistic_problem import Array


@dataclass
class ArraySeat:
    """One peer's rows of the stacked arrays. Algorithms keep what they read, so they get copies."""

    own_weights: Array
    own_gradient: Array
    share = 1.0

    @property
    def weights(self) -> Array:
        return self.own_weights.copy()

    @weights.setter
    def weights(self, value: Array) -> None:
        self.own_weights[...] = value

    @property
    def gradient(self) -> Array:
        return self.own_gradient.copy()

    @gradient.setter
    def gradient(self, value: Array) -> None:
        self.own_gradient[...] = value


class Rounds:
    """Answers all peers' `Mix` requests together."""

    def __init__(self, mixing: Mixing) -> None:
        self._matrices = itertools.cycle(mixing.matrices)
        self._matrix = mixing.matrices[0]

    def drive(self, coroutines: list[Coroutine[Any, Any, None]]) -> None:
        answers: list[Any] = [None] * len(coroutines)
        while True:
            requests: list[Mix] = []
            for coroutine, answer in zip(coroutines, answers, strict=True):
                try:
                    requests.append(coroutine.send(answer))
                except StopIteration:
                    continue
            if not requests:
                return
            if len(requests) < len(coroutines):
                raise UsageError("all peers must mix in the same order")
            if not requests[0].again:
                self._matrix = next(self._matrices)
            stacks = map(np.array, zip(*(request.values for request in requests), strict=True))
            mixed = [(self._matrix @ x.reshape(len(x), -1)).reshape(x.shape) for x in stacks]
            answers = list(zip(*mixed, strict=True))


def iterates(
    make: Callable[[], Algorithm],
    mixing: Mixing,
    gradients: Callable[[Array], Array],
    start: Array,
    mu: float | Array,
) -> Iterator[Array]:
    """The stacked weights at the start and after each SGD step, without end.

    Their shape is (..., peers, features). Leading axes hold independent runs, which share Python's overhead.
    """
    weights, gradient, rounds = start.copy(), np.zeros_like(start), Rounds(mixing)
    # The seats have only the weights, the gradient and the share, which is all that these algorithms use.
    peers: list[tuple[Algorithm, Any]]
    peers = [(make(), ArraySeat(weights[..., k, :], gradient[..., k, :])) for k in range(mixing.size)]
    for algorithm, _ in peers:
        algorithm.restart()
    while True:
        yield weights.copy()
        gradient[...] = gradients(weights)
        rounds.drive([algorithm.before_step(seat) for algorithm, seat in peers])
        weights -= mu * gradient
        for algorithm, _ in peers:
            algorithm.steps += 1
        rounds.drive([algorithm.after_step(seat) for algorithm, seat in peers])
