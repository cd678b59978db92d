"""Random fault schedules. A seed decides everything, so a failure replays exactly."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from peer.lab.simulator.ledger import Averages, Exchanges, Violation
from peer.lab.simulator.subjects import Habits, Subject
from peer.lab.simulator.wires import Network
from peer.lab.simulator.world import World
from peer.protocol.lineage import LEAST_LIKENESS
from peer.protocol.overlay import RINGS
from peer.tensors.codecs import CODECS
from peer.wire.peer_pb2 import TRAINING

FAULTY_SECONDS = 4.0
LONGEST_FAULT = 6.0  # longer than the silence that ends a link
SETTLING_SECONDS = 90.0
# Percent of schedules. Cost grows with the square of the size, and small swarms hit races as often.
SIZES = {(2, 3): 58, (4, 5): 35, (6, 10): 6.3, (11, 32): 0.6, (33, 64): 0.1}


@dataclass(frozen=True)
class Tally:
    peers: int
    faults: int
    exchanges: int
    averages: int
    fingerprint: tuple[int, float]  # equal between two runs only if they went the same way


class Simulation:
    def __init__(
        self, seed: int, peers: int | None = None, trace: Callable[[str], None] = lambda line: None
    ) -> None:
        self.world = World(seed)
        self._chance = chance = self.world.random
        self._trace = trace
        count = chance.randint(*chance.choices(list(SIZES), list(SIZES.values()))[0])
        self._names = [f"p{index}" for index in range(peers or count)]
        latency = chance.choice([0.0005, 0.01, 0.05, 0.15])
        self._network = Network(
            self.world, latency, latency * chance.choice([0, 1]), chance.choice([1e4, 1e6, 1e9])
        )
        self._habits = Habits(
            chance.choice(["auto", *CODECS]), chance.choice([0.3, 1.0]), chance.choice([0.3, 1.0])
        )
        self._habits.call_gap *= max(1, len(self._names) / 8)
        self._exchanges = Exchanges()
        self._averages = Averages(self._names)
        self._same_start = chance.random() < 0.5
        self._behind_nat = (
            {name for name in self._names[1:] if chance.random() < 0.4} if chance.random() < 0.15 else set()
        )
        self._public = [name for name in self._names if name not in self._behind_nat]
        self._subjects: dict[str, Subject] = {}
        self._faults = 0

    def run(self) -> Tally:
        chance, world = self._chance, self.world
        for name in self._names:
            world.at(chance.uniform(0, 1), partial(self._launch, name))
        world.run(1.0)
        kinds = [
            self._kill,
            self._freeze,
            self._partition,
            self._drop,
            self._reset,
            self._slow,
            self._blow_up,
        ]
        kinds = [*chance.sample(kinds, chance.randint(1, 4)), self._reset]
        ends = [0.0]
        for _ in range(chance.randint(3, 8 + len(self._names) // 2)):
            at, lasts = 1 + chance.uniform(0, FAULTY_SECONDS), chance.uniform(0, 1) ** 3 * LONGEST_FAULT
            world.at(at, partial(self._inject, chance.choice(kinds), lasts))
            ends.append(at + lasts)
        world.run(max(ends))
        self._settle()
        weights = float(sum(subject.weights().sum() for subject in self._subjects.values()))
        return Tally(
            len(self._names),
            self._faults,
            self._exchanges.mixed,
            self._averages.completed,
            (world.events, weights),
        )

    def _launch(self, name: str, checkpoint: memoryview | None = None) -> None:
        start = 0 if self._same_start else self._chance.getrandbits(32)
        subject = self._subjects[name] = Subject(
            self._network,
            name,
            self._habits,
            self._exchanges,
            self._averages,
            start,
            name in self._behind_nat,
        )
        # Some list every peer, and some only the first.
        subject.launch(self._public if self._chance.random() < 0.3 else self._public[:1], checkpoint)

    def _inject(self, fault: Callable[[Subject], Callable[[], object] | None], lasts: float) -> None:
        subject = self._subjects[self._chance.choice(self._names)]
        if subject.host.alive and not subject.host.frozen:
            self._faults += 1
            self._trace(f"{self.world.now:7.3f} {fault.__name__[1:]} {subject.name} for {lasts:.3f}")
            if undo := fault(subject):
                self.world.at(self.world.now + lasts, undo)

    def _kill(self, subject: Subject) -> Callable[[], object]:
        keeps_state = self._chance.random() < 0.5 and not subject.tenure.over
        checkpoint = subject.trainee.capture() if keeps_state else None
        subject.kill(silently=self._chance.random() < 0.3)
        return partial(self._launch, subject.name, checkpoint)

    def _freeze(self, subject: Subject) -> Callable[[], object]:
        subject.host.frozen = True
        return subject.host.thaw

    def _slow(self, subject: Subject) -> Callable[[], object]:
        subject.slowness = 10.0
        return partial(setattr, subject, "slowness", 1.0)

    def _blow_up(self, subject: Subject) -> None:
        # One at a time, and never a run's only copy: there would be nothing to heal from.
        others = [other for other in self._subjects.values() if other is not subject]
        if all(not other.tenure.over for other in others):
            subject.blow_up(self._chance.choice([math.nan, 1e6]))

    def _reset(self, subject: Subject) -> None:
        ends = subject.machine.ends
        for end in self._chance.sample(ends, self._chance.randint(min(len(ends), 1), len(ends))):
            end.reset()

    def _drop(self, subject: Subject) -> Callable[[], object]:
        return self._block(
            [(subject.name, self._chance.choice([n for n in self._names if n != subject.name]))]
        )

    def _partition(self, subject: Subject) -> Callable[[], object]:
        side = {subject.name, *self._chance.sample(self._names, self._chance.randrange(len(self._names) - 1))}
        pairs = itertools.permutations(self._names, 2)
        return self._block([(one, other) for one, other in pairs if (one in side) != (other in side)])

    def _block(self, pairs: list[tuple[str, str]]) -> Callable[[], object]:
        self._network.blocked.update(pairs)
        return partial(self._network.unblock, pairs)

    def _settle(self) -> None:
        """With the faults over, there must soon be one swarm, one model, and no exchange half done."""
        subjects, names = list(self._subjects.values()), sorted(self._names)

        def expect(problem: Callable[[], object], what: str) -> None:
            if not self.world.run_until(lambda: not problem(), SETTLING_SECONDS):
                raise Violation(f"after the faults, {what}: {problem()}")
            self._trace(f"{self.world.now:7.3f} no longer true: {what}")

        def unlike() -> list[str]:
            first = subjects[0].weights()
            return [
                subject.name
                for subject in subjects
                if subject.trainee.origin != subjects[0].trainee.origin
                or subject.stack.membership.me.role != TRAINING
                or not subject.trainee.partners.all_open
                or subject.tenure.over
                or np.corrcoef(first, subject.weights())[0, 1] < LEAST_LIKENESS
            ]

        self._habits.patient = True
        expect(lambda: [s.name for s in subjects if s.members != names], "there is no one membership")
        if any(not subject.tenure.over for subject in subjects):
            expect(unlike, "there is no one lineage")
        for subject in subjects:
            subject.last_participants = []
        expect(
            lambda: [s.name for s in subjects if s.last_participants != names], "no average includes everyone"
        )
        self._habits.training = self._habits.calling = False
        expect(self._exchanges.half_applied, "the sum is not kept, for an exchange stays half applied")
        if not self._behind_nat:
            expect(
                lambda: [s.name for s in subjects if len(s.stack.overlay.neighbours) > 2 * RINGS],
                "some have too many neighbours",
            )
        self._averages.check_agreement()
