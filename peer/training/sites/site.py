"""The swarm as each rank of a site sees it. All ranks learn the same things at the same step."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from peer import errors
from peer.errors import PeerError
from peer.node import Average
from peer.tensors.averaging import PLAIN, Bundle, Tensors
from peer.tensors.raw import from_bytes, to_bytes
from peer.training import guards, moments
from peer.training.checkpoints import Stateful
from peer.training.marks import Marks
from peer.training.participant import Participant
from peer.training.schedule import Schedule
from peer.training.sites.leader import SiteTrainee
from peer.training.sites.ranks import Ranks
from peer.training.sites.shards import Shards
from peer.training.state import State
from peer.training.swarm import Swarm

T = TypeVar("T")


@dataclass
class _Position:
    step: int
    total_steps: int
    own_steps: int
    skipped_to: int
    at_length: bool
    over: bool
    members: list[str]


class Site(Swarm):
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        schedule: Callable[[Callable[[], int]], Schedule | None],
        extra_state: Mapping[str, Stateful],
        join: Callable[[Shards], Participant],
    ) -> None:
        """`join` runs on rank 0 alone."""
        self._ranks = ranks = Ranks()
        self._peer: Participant | None = None
        self._joined = True
        self._done_at = (-1, False)  # an own step at the run's length, and what rank 0 then said
        self._scale = moments.UpdateScale(optimizer)
        self._schedule: Schedule | None = None
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(ranks.close)
            self._shards = Shards(ranks, model, optimizer)

            def start() -> tuple[int, dict[str, Any], list[str]]:
                self._peer = join(self._shards)
                cleanup.callback(self._peer.leave)
                return self._peer.seed, self._peer.status(), self._peer.participants

            self.seed, self._status, self.participants = self._lead(start)
            self._marks = self._peer.driver.marks if self._peer else Marks()
            self._digest = ""
            self._share_extra_state(extra_state)
            if not ranks.leads:
                cleanup.enter_context(guards.sole_owner(model))
                self._schedule = schedule(lambda: self._position.own_steps)
            if self._schedule:
                self._schedule.move_to(self.step)
                self._schedule.take_over()
                cleanup.callback(self._schedule.give_back)
            cleanup.enter_context(guards.around_steps(optimizer, self._before_step, self._after_step))
            self._cleanup = cleanup.pop_all()

    @property
    def name(self) -> str:
        return str(self._status["name"])

    @property
    def address(self) -> str:
        return str(self._status["address"])

    @property
    def members(self) -> list[str]:
        return self._position.members

    @property
    def step(self) -> int:
        return self._position.step

    @property
    def total_steps(self) -> int:
        return self._position.total_steps

    @property
    def done(self) -> bool:
        position = self._position
        if position.over or not (self._joined and position.at_length):
            return position.over or not self._joined
        if self._peer and self._done_at[0] != position.own_steps:
            # It depends on what the loop has asked `every`, and rank 0 may have asked more.
            self._done_at = (position.own_steps, self._peer.done)
            self._ranks.share({"done": self._done_at})
        while self._done_at[0] != position.own_steps:
            self._listen()
        return self._done_at[1]

    def status(self) -> dict[str, Any]:
        return self._peer.status() if self._peer else self._status

    def digest(self) -> str:
        return self._lead(lambda: self._leader.digest()) if self._joined else self._digest

    def every(self, n: int) -> bool:
        self._marks.skipped_to = self._position.skipped_to
        return self._marks.due(n, self.step, self._position.own_steps)

    def log(self, **metrics: Tensor | float) -> None:
        if self._peer:
            self._peer.log(**metrics)

    def stop(self) -> None:
        if self._peer:
            self._peer.stop()

    def finish(self, timeout: float | None = None) -> None:
        def finish() -> tuple[list[str], str, dict[str, Any]]:
            self._leader.finish(timeout)
            return self._leader.participants, self._leader.digest(), self._leader.status()

        try:
            if self._joined:
                self.participants, self._digest, self._status = self._lead(finish)
        finally:
            self.leave()

    def leave(self) -> None:
        self._joined = False
        self._scale.undo()
        self._cleanup.close()

    def _agree(self, timeout: float | None) -> None:
        self._marks.mark_of_call(self._position.own_steps)
        self._lead(lambda: self._leader._agree(timeout))

    def _pool(self, tensors: Tensors, weight: float, codec: str, timeout: float | None) -> Average:
        """The mean over the ranks of all sites, each with its own weight."""
        self._marks.mark_of_call(self._position.own_steps)
        bundle, total = Bundle(tensors, weight), torch.tensor(float(weight), dtype=torch.float64)
        self._ranks.add_up(total)
        means = []
        for kind, payload in map(bundle.read, range(bundle.pieces)):
            values = from_bytes(payload, getattr(torch, PLAIN[kind].name), torch.device("cpu"))
            self._ranks.add_up(values)
            means.append(to_bytes(values / (float(total) or 1)))
        pooled = _copies(tensors)

        def pool() -> list[str]:
            Bundle(pooled).fill(means)
            return self._leader._pool(pooled, float(total), codec, timeout).participants

        participants, result = self._lead(pool), Bundle(pooled)
        bundle.fill([self._ranks.share_bytes(result.read(index)[1]) for index in range(result.pieces)])
        return Average(tensors, participants)

    @property
    def _leader(self) -> Participant:
        assert self._peer is not None
        return self._peer

    def _before_step(self) -> None:
        scale = self._lead(lambda: self._leader.driver.before_step())
        if not self._peer:
            self._scale.apply(scale)

    def _after_step(self) -> None:
        def after_step() -> None:
            self._shards.stepped()
            self._leader.driver.after_step()
            trainee = self._leader.driver.trainee
            if self._shards.sharded and isinstance(trainee, SiteTrainee):
                trainee.replica.read_ahead()

        self._scale.undo()
        self._lead(after_step)

    def _share_extra_state(self, extra_state: Mapping[str, Stateful]) -> None:
        restored = self._lead(lambda: self._leader.driver.checkpoints.restored)
        for name in restored:
            state = State()
            state.put(name, extra_state[name].state_dict() if self._peer else None)
            shared = State.unpack(self._ranks.share_bytes(state.pack()))
            if not self._peer:
                extra_state[name].load_state_dict(shared.get(name))

    def _lead(self, work: Callable[[], T]) -> T:
        """Rank 0 does `work`, while the others obey its orders. All get its result, or its error."""
        if self._ranks.leads:
            self._shards.attended_by = threading.get_ident()
            try:
                result = work()
            except PeerError as error:
                with contextlib.suppress(PeerError):
                    self._ranks.share({"error": [type(error).__name__, str(error)]})
                raise
            finally:
                self._shards.attended_by = None
            self._position = self._read_position()
            self._ranks.share({"result": result, "position": asdict(self._position)})
            return result
        while "result" not in (message := self._listen()):
            pass
        self._position = _Position(**message["position"])
        if self._schedule:
            self._schedule.move_to(self.step)
        theirs: T = message["result"]
        return theirs

    def _listen(self) -> dict[str, Any]:
        message: dict[str, Any] = self._ranks.share()
        if "error" in message:
            raise getattr(errors, message["error"][0], PeerError)(message["error"][1])
        if "order" in message:
            self._shards.obey(*message["order"])
        self._done_at = tuple(message.get("done", self._done_at))
        return message

    def _read_position(self) -> _Position:
        peer = self._leader
        own_steps = peer.driver.trainee.progress.own_steps
        return _Position(
            peer.step,
            peer.total_steps,
            own_steps,
            peer.skipped_to,
            peer.driver.at_length,
            peer.over,
            peer.members,
        )


def _copies(tensors: Tensors) -> Tensors:
    if isinstance(tensors, Tensor):
        return tensors.detach().clone()
    if isinstance(tensors, Mapping):
        return {key: tensor.detach().clone() for key, tensor in tensors.items()}
    return [tensor.detach().clone() for tensor in tensors]
