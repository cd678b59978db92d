"""A virtual peer that trains a tiny model and calls `average`, with all that it does put in the ledger."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from peer.algorithms.gossip import GossipEdge
from peer.algorithms.pacing import Policy
from peer.errors import PeerError
from peer.lab.simulator.ledger import Averages, Entry, Exchanges, Tenure, Vector, Violation
from peer.lab.simulator.peers import VirtualPeer
from peer.lab.simulator.wires import Network
from peer.protocol.edge import Message, Settled
from peer.protocol.ports import Service
from peer.protocol.rounds import Call, Mean
from peer.tensors.averaging import Bundle
from peer.tensors.manifest import Manifest
from peer.tensors.replica import Replica
from peer.training.state import State
from peer.training.trainee import Trainee
from peer.wire.peer_pb2 import TRAINING, Record

SHAPE = (4, 32)
UPDATE_SIZE = 0.05
PIECE_BYTES = 64  # so that a tiny input still has several pieces, with several roots


@dataclass
class Habits:
    """What all of one simulation's peers do. The schedule changes it as the run goes."""

    codec: str
    step_time: float
    call_gap: float
    training: bool = True
    calling: bool = True
    patient: bool = False  # calls have no timeout


class Subject(VirtualPeer, Service):
    def __init__(
        self,
        network: Network,
        name: str,
        habits: Habits,
        exchanges: Exchanges,
        averages: Averages,
        start: int,
        behind_nat: bool,
    ) -> None:
        """Peers with the same `start` begin from the same weights."""
        super().__init__(network, name, behind_nat, work_time=0.01)
        self.slowness = 1.0
        self.call: tuple[Call, Entry] | None = None
        self.last_participants: list[str] = []
        self._returned: list[Entry] = []
        self._habits = habits
        self._exchanges = exchanges
        self._averages = averages
        self._noise = np.random.default_rng(self.host.random.getrandbits(32))
        model = nn.ParameterList(
            [torch.from_numpy(np.random.default_rng(start).standard_normal(SHAPE, np.float32))]
        )
        self._array = model[0].detach().numpy().reshape(-1)
        optimizer = torch.optim.SGD(model.parameters())
        self.trainee = Trainee(
            Replica(Manifest(model, optimizer)),
            optimizer,
            Policy(habits.codec),
            self.host.now,
            lambda: 0.0,
            {},
        )
        self.tenure = Tenure(name, self.weights())
        self._open_edge = self.trainee.gossip.open
        self.trainee.gossip.open = self._open_watched_edge  # type: ignore[method-assign, assignment]

    def launch(self, hints: list[str], checkpoint: memoryview | None = None) -> None:
        if checkpoint is not None:
            self.trainee.restore(State.unpack(checkpoint), "the checkpoint")
            self.tenure = Tenure(self.name, self.weights())
        stack = self.start(Record(origin=self.trainee.origin), hints)
        self.trainee.attach(stack)
        stack.mesh.add(self)
        self._started_at = self.host.now()
        self._later(0.1, self._tick)
        self._later(self._habits.call_gap, self._call)

    def weights(self) -> Vector:
        return self.trainee.replica.read(0, self.trainee.replica.size).numpy().astype(np.float64)

    def blow_up(self, factor: float) -> None:
        self.tenure.over = True
        with np.errstate(all="ignore"):
            self._array *= factor

    def kill(self, silently: bool = False) -> None:
        self.tenure.over = True
        super().kill(silently)

    def view_changed(self) -> None:
        members = set(self.stack.membership.members)
        if self.call:
            self.call[1].in_view &= members
        # Two peers stay connected only if neither loses the other before both have returned.
        self._returned = [
            entry for entry in self._returned if not all(fellow.over for fellow in entry.fellows)
        ]
        for entry in self._returned:
            entry.in_view -= {fellow.peer for fellow in entry.fellows if not fellow.over} - members

    def _later(self, usual: float, callback: Callable[[], None]) -> None:
        self.host.later(usual * self.host.random.uniform(0.5, 1.5), callback)

    def _tick(self) -> None:
        trainee, membership = self.trainee, self.stack.membership
        if trainee.take_offer(lambda *_: True):
            self.tenure.over = True
            self.tenure = Tenure(self.name, self.weights())
        if membership.me.role != TRAINING:
            alone = len(membership.members) == 1
            if (
                self.host.now() - self._started_at > 3
                if alone
                else trainee.holds_run_state(self.stack.overlay.complete)
            ):
                trainee.begun = True
                membership.publish(role=TRAINING)
        elif self._habits.training:
            update = UPDATE_SIZE * self._noise.standard_normal(self._array.shape, np.float32)
            self._array += update
            self.tenure.expected += update
            trainee.count_step()
        trainee.replica.land()
        self.tenure.check(self.weights())
        self._later(
            self._habits.step_time * self.slowness if membership.me.role == TRAINING else 0.2, self._tick
        )

    def _call(self) -> None:
        if not self._habits.calling:
            return
        chance = self.host.random
        entry = self._averages.enter(
            self.name, self.stack.mesh.id, chance.choice([1.0, 2.0]), self._noise.standard_normal(12)
        )
        tensor = torch.from_numpy(entry.values.copy())
        bundle = Bundle(tensor, entry.weight, piece_bytes=PIECE_BYTES)

        def done(outcome: Mean | PeerError | None) -> None:
            if not np.array_equal(tensor.numpy(), entry.values):
                raise Violation(f"average changed the input of {self.name} before it had a result")
            if isinstance(outcome, Mean):
                bundle.fill(outcome.payloads)
                self._averages.returned(entry, tensor.numpy(), outcome.weight, outcome.participants)
                self.last_participants = outcome.participants
            tensor.fill_(np.nan)  # the caller is free to reuse it
            self.call, entry.over = None, True
            self._returned.append(entry)
            self._later(self._habits.call_gap, self._call)

        def time_out() -> None:
            if self.call and self.call[0] is call and not self._habits.patient:
                self.stack.rounds.withdraw(call)
                done(None)

        call = Call(bundle, done)
        self.call = (call, entry)
        entry.in_view = set(self.stack.membership.members)
        if chance.random() < 0.1:
            self.host.later(chance.uniform(0.0, 3.0), time_out)
        self.stack.rounds.call(call)

    def _open_watched_edge(self, name: str, seed: bytes, round_trip: Callable[[], float]) -> "_WatchedEdge":
        return _WatchedEdge(self._open_edge(name, seed, round_trip), seed, self, self._exchanges)


class _WatchedEdge:
    """Measures what each exchange really does to the weights."""

    def __init__(self, edge: GossipEdge, seed: bytes, subject: Subject, exchanges: Exchanges) -> None:
        self.release, self.observe = edge.release, edge.observe
        self._edge = edge
        self._seed = seed
        self._subject = subject
        self._exchanges = exchanges

    def compose(self, number: int, void: bool) -> Message:
        self._exchanges.offered((self._seed, number), self._subject.tenure)
        return self._edge.compose(number, void)

    def settle(self, mine: Message, theirs: Message) -> Settled:
        before = self._subject.weights()
        how = self._edge.settle(mine, theirs)
        if how is Settled.MIXED:
            with np.errstate(all="ignore"):
                change = self._subject.weights() - before
            self._exchanges.applied((self._seed, mine[0].number), self._subject.tenure, change)
        elif not (mine[0].void or theirs[0].void or mine[0].reference_check == theirs[0].reference_check):
            raise Violation(f"the two ends of an edge of {self._subject.name} hold different references")
        return how
