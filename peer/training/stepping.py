"""Runs a lockstep `Algorithm` round a trainee's optimizer steps."""

import math
import numbers
from collections.abc import Coroutine
from typing import Any

import torch
from torch import Tensor

from peer.algorithms.base import Algorithm, Mix
from peer.errors import UsageError
from peer.neighbourhood import Neighbourhood, call
from peer.protocol.lineage import absurd, far_apart
from peer.tensors.averaging import Bundle
from peer.tensors.raw import peak
from peer.training.trainee import Trainee
from peer.wire.peer_pb2 import Share


class _Seat:
    def __init__(self, trainee: Trainee) -> None:
        self._replica = trainee.replica
        self._census = trainee.census

    @property
    def share(self) -> float:
        return self._census.share

    @property
    def weights(self) -> Tensor:
        return self._replica.read(0, self._replica.size + self._replica.statistics_size)

    @weights.setter
    def weights(self, values: Tensor) -> None:
        self._replica.write(values)

    @property
    def gradient(self) -> Tensor:
        return self._replica.read_gradient()

    @gradient.setter
    def gradient(self, values: Tensor) -> None:
        self._replica.write_gradient(values)


class Stepping:
    def __init__(self, trainee: Trainee, algorithm: Algorithm, neighbourhood: Neighbourhood) -> None:
        self.algorithm = algorithm
        self.neighbourhood = neighbourhood
        self._trainee = trainee
        self._seat = _Seat(trainee)
        neighbourhood.lockstep.gate = trainee.partners.may_mix
        trainee.partners.on_judged = neighbourhood.lockstep.advance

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
        tensors = [
            torch.tensor(float(value), dtype=torch.float64)
            if isinstance(value, numbers.Real)
            else value.clone()
            for value in request.values
        ]
        own_peak = (
            trainee.replica.peak() if all(math.isfinite(peak(tensor)) for tensor in tensors) else math.inf
        )
        share, suspects = Share(count=progress.count(), speed=progress.speed, peak=own_peak), []

        def fit(remote: int, theirs: Share) -> bool:
            if absurd(theirs.peak, own_peak) or absurd(own_peak, theirs.peak) or far_apart(share, theirs):
                suspects.append(remote)
            return remote not in suspects

        result = await self.neighbourhood.mix(Bundle(tensors), share, request.again, fit)
        if suspects:
            await call(lambda: trainee.partners.judge_again(suspects))
        for name, theirs in result.heard.items():
            progress.catch_up_with(theirs.count)
            trainee.note_exchange(name, None if request.again else result.disagreement)
        if result.heard:
            trainee.heard_peak = max(theirs.peak for theirs in result.heard.values())
        pairs = zip(request.values, tensors, strict=True)
        return tuple(float(tensor) if isinstance(value, numbers.Real) else tensor for value, tensor in pairs)
