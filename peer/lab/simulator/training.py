"""`peer simulate`: a task trained by virtual peers, on the daemon's own protocol and algorithms."""

import itertools
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any

from peer.errors import PeerError, UsageError
from peer.lab.simulator.peers import VirtualPeer
from peer.lab.simulator.wires import Network
from peer.lab.simulator.world import World
from peer.neighbourhood import Wait
from peer.protocol.rounds import Call, Mean
from peer.settings import Settings
from peer.status import finite
from peer.tasks.runner import Stepper, evaluate
from peer.tasks.task import Task
from peer.tensors.averaging import Bundle
from peer.tensors.raw import digest
from peer.training.choosing import Choice
from peer.training.joining import make_trainee
from peer.training.stepping import Stepping, attach
from peer.wire.peer_pb2 import DONE, TRAINING, Record

POLL = 0.01
STALL = 120.0  # virtual seconds, beyond a step's own time


class VirtualTrainer(VirtualPeer):
    def __init__(self, network: Network, name: str, task: Task, settings: Settings, choice: Choice) -> None:
        super().__init__(network, name)
        self.task = task
        self.trainee = make_trainee(task.model, task.optimizer, settings, choice, self.host.now, lambda: 0.0)
        self.on_step: Callable[[], object] = lambda: None
        self.result: dict[str, Any] | None = None
        self._settings = settings
        self._weight = float(str(task.settings.get("weight", settings.weight)))
        self._choice = choice
        self._stepping: Stepping | None = None

    @property
    def share_done(self) -> float:
        progress, settings = self.trainee.progress, self._settings
        return (
            progress.total / settings.total_steps
            if settings.total_steps
            else progress.step / (settings.steps or 1)
        )

    def launch(self, hints: Sequence[str], step_time: float) -> None:
        stack = self.start(Record(origin=self.trainee.origin, weight=self._weight), hints)
        if self._settings.topology != "auto":
            stack.overlay.topology = self._choice.layout.neighbours
        self._stepping = attach(self.trainee, stack, self._choice)
        self._resume(self._live(step_time), None)

    def _resume(self, life: Coroutine[Any, Any, None], answer: object) -> None:
        try:
            request: Wait = life.send(answer)
        except StopIteration:
            return
        request.start(lambda result: self.host.soon(lambda: self._resume(life, result)))

    async def _sleep(self, seconds: float) -> None:
        await Wait(lambda answer: self.host.later(seconds, lambda: answer(None)))

    async def _until(self, condition: Callable[[], object]) -> None:
        while self._catch_up() or not condition():
            await self._sleep(POLL)

    def _catch_up(self) -> bool:
        adopted = self.trainee.take_offer(lambda *_: True) is not None
        if adopted and self._stepping:
            self._stepping.adopted()
        self.trainee.replica.land()
        return adopted

    async def _live(self, step_time: float) -> None:
        trainee, membership, census = self.trainee, self.stack.membership, self.trainee.census
        await self._until(
            lambda: (
                (census.under_way or len(membership.members) >= self._settings.min_peers)
                and (self._settings.min_peers == 1 or trainee.holds_run_state(self.stack.overlay.complete))
            )
        )
        trainee.begun = True
        membership.publish(role=TRAINING)
        await self._until(lambda: not trainee.awaited(self.stack.overlay.complete))
        stepper = Stepper(self.task)
        for batch in self._batches():
            await self._sleep(step_time * self.host.random.uniform(0.95, 1.05))
            stepper.backward(batch, self.share_done)
            await self._step()
            self.on_step()
            if self.share_done >= 1 - 1e-9:
                break
        await self._finish()

    def _batches(self) -> Iterator[Any]:
        for _ in itertools.count():
            batches = iter(self.task.batches)
            if (first := next(batches, batches)) is batches:
                raise UsageError("the task's batches ran out")
            yield from itertools.chain([first], batches)

    async def _step(self) -> None:
        trainee, stepping, gossip = self.trainee, self._stepping, self.trainee.gossip
        if stepping:
            await stepping.before_step()
        trainee.before_step(
            stepping.update_scale() if stepping else trainee.progress.update_scale(trainee.census.share)
        )
        self.task.optimizer.step()
        trainee.end_step()
        trainee.count_step()
        if stepping:
            await stepping.after_step()
        while not stepping and trainee.must_wait(self._settings.max_local_steps):
            gossip.hurried = True
            trainee.partners.pump()
            await self._sleep(POLL)
        self._catch_up()

    async def _finish(self) -> None:
        trainee, before = self.trainee, evaluate(self.task)
        self.stack.membership.publish(role=DONE)
        if self._stepping:
            self._stepping.stand_aside()
        await self._until(lambda: trainee.partners.settled and not trainee.census.busy)
        trainee.partners.hold(True)
        await self._until(lambda: trainee.partners.quiet)
        bundle = Bundle(trainee.manifest.mixed(), self._weight)
        mean: Mean | PeerError = await Wait(
            lambda answer: self.stack.rounds.call(Call(bundle, answer, last=True))
        )
        if isinstance(mean, PeerError):
            raise mean
        bundle.fill(mean.payloads)
        self.result = {
            "name": self.name,
            "step": self._settings.steps or int(trainee.progress.step),
            "metrics": finite(evaluate(self.task)),
            "metrics_before_average": finite(before),
            "digest": digest(trainee.manifest.mixed().values()).hex(),
            "participants": mean.participants,
            "graph_changes": self.stack.membership.changes,
            "exchanges": trainee.exchanges,
            "bytes_sent": self.machine.bytes_sent,
        }


def simulate(
    tasks: Sequence[Task],
    settings: Settings,
    choice: Choice,
    step_time: float,
    latency: float,
    seed: int,
    on_progress: Callable[[float, Sequence[VirtualTrainer]], None],
) -> dict[str, Any]:
    world = World(seed)
    network = Network(world, latency)
    network.uplink = settings.max_bandwidth or network.uplink
    names = sorted(str(entry.name) for entry in choice.layout.entries)
    names = names or [f"peer-{index:0{len(str(len(tasks) - 1))}}" for index in range(len(tasks))]
    trainers = [
        VirtualTrainer(network, name, task, settings, choice) for name, task in zip(names, tasks, strict=True)
    ]
    for index, trainer in enumerate(trainers):
        trainer.launch(names[max(index - 1, 0) // 2 :][:1], step_time)
    moved_at, steps = 0.0, 0
    while not all(trainer.result for trainer in trainers):
        world.run(10 * step_time)
        if (now := sum(trainer.trainee.progress.own_steps for trainer in trainers)) != steps:
            moved_at, steps = world.now, now
            on_progress(world.now, trainers)
        elif world.now - moved_at > STALL + step_time + 5000 * latency:
            raise PeerError("the simulated run stalled")
    return {"virtual_seconds": round(world.now, 3), "peers": [trainer.result for trainer in trainers]}
