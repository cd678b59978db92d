"""Runs an `Algorithm` round a trainee's optimizer steps."""

import math
import numbers
from collections.abc import Coroutine
from typing import Any, Protocol

import torch

from peer.algorithms.base import Algorithm, Mix
from peer.algorithms.everyone import GlobalAlgorithm
from peer.errors import UsageError
from peer.neighbourhood import Neighbourhood, call
from peer.protocol.lineage import absurd, far_apart
from peer.protocol.stack import Stack
from peer.tensors.averaging import Bundle
from peer.tensors.devices import allocate
from peer.tensors.raw import peak
from peer.training.choosing import Choice
from peer.training.global_rounds import GlobalRounds
from peer.training.seat import TraineeSeat
from peer.training.trainee import Trainee
from peer.wire.peer_pb2 import Share


class Stepping(Protocol):
    async def before_step(self) -> None: ...

    async def after_step(self) -> None: ...

    def update_scale(self) -> float: ...

    # On the protocol's thread.

    def pause(self, paused: bool) -> None:
        """While this peer waits in a call of the user's, nobody may wait for it in the algorithm's."""

    def abandon(self) -> None:
        """End the open round without the others."""

    def adopted(self) -> None: ...

    def stand_aside(self) -> None:
        """This peer has taken its last step."""


def attach(trainee: Trainee, stack: Stack, choice: Choice) -> Stepping | None:
    """Put a trainee and its algorithm on the protocol. None for gossip, which needs no stepping."""
    trainee.attach(stack)
    if isinstance(trainee.algorithm, GlobalAlgorithm):
        return GlobalRounds(trainee, trainee.algorithm, stack)
    if trainee.algorithm:
        return NeighbourRounds(trainee, trainee.algorithm, Neighbourhood(stack, choice.layout), choice.codec)
    return None


class NeighbourRounds:
    def __init__(
        self, trainee: Trainee, algorithm: Algorithm, neighbourhood: Neighbourhood, codec: str
    ) -> None:
        self.algorithm = algorithm
        self.neighbourhood = neighbourhood
        self._trainee = trainee
        self._codec = codec
        self._seat = TraineeSeat(trainee)
        neighbourhood.lockstep.gate = trainee.partners.may_mix
        trainee.partners.on_judged = neighbourhood.lockstep.advance

    def pause(self, paused: bool) -> None:
        self.neighbourhood.lockstep.pause(paused)

    def abandon(self) -> None:
        self.neighbourhood.lockstep.leave_epoch()

    adopted = abandon

    def stand_aside(self) -> None:
        self.neighbourhood.lockstep.stand_aside()

    async def before_step(self) -> None:
        if self._trainee.partners.losing:
            await self.neighbourhood.stand_aside()  # and train alone, until the better weights are here
            restart = True
        else:
            restart = await self.neighbourhood.begin()
        if restart:
            self.algorithm.steps = 0
            self.algorithm.restart()
        await self._run(self.algorithm.before_step(self._seat))

    async def after_step(self) -> None:
        self.algorithm.steps += 1
        await self._run(self.algorithm.after_step(self._seat))

    def update_scale(self) -> float:
        if self.algorithm.replaces_update:
            return 0.0
        return 1.0 if self.algorithm.applies_share else self._seat.share

    async def _run(self, hook: Coroutine[Any, Any, None]) -> None:
        answer = None
        try:
            while True:
                request = hook.send(answer)
                if not isinstance(request, Mix):
                    raise UsageError("an Algorithm may await only self.mix(...)")
                answer = await self._mix(request)
        except StopIteration:
            return

    async def _mix(self, request: Mix) -> tuple[Any, ...]:
        trainee, progress = self._trainee, self._trainee.progress
        tensors = [_own_copy(value) for value in request.values]
        own_peak = (
            trainee.replica.peak() if all(math.isfinite(peak(tensor)) for tensor in tensors) else math.inf
        )
        share, suspects = Share(count=progress.count(), speed=progress.speed, peak=own_peak), []

        def fit(remote: int, theirs: Share) -> bool:
            if absurd(theirs.peak, own_peak) or absurd(own_peak, theirs.peak) or far_apart(share, theirs):
                suspects.append(remote)
            return remote not in suspects

        # A codec is for the parameters of whole vectors: not for their buffers, or for anything else.
        size, whole = self._seat.size, (self._seat.size + self._seat.statistics_size,)
        coded = [tensor[:size] for tensor in tensors if tensor.shape == whole]
        exact = [tensor[size:] if tensor.shape == whole else tensor for tensor in tensors]
        bundle = Bundle(coded, codec=self._codec, exact=exact)
        result = await self.neighbourhood.mix(bundle, share, request.again, fit)
        if suspects:
            await call(lambda: trainee.partners.judge_again(suspects))
        for name, theirs in result.heard.items():
            progress.catch_up_with(theirs.count)
            trainee.note_exchange(name, None if request.again else result.disagreement)
        if result.heard:
            trainee.heard_peak = max(theirs.peak for theirs in result.heard.values())
        pairs = zip(request.values, tensors, strict=True)
        return tuple(float(tensor) if isinstance(value, numbers.Real) else tensor for value, tensor in pairs)


def _own_copy(value: Any) -> torch.Tensor:
    if isinstance(value, numbers.Real):
        return torch.tensor(float(value), dtype=torch.float64)
    return allocate(value.numel(), value.dtype, value.device).view(value.shape).copy_(value.detach())
