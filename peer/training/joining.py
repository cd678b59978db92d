"""`join`: from a model and an optimizer to a peer that holds the run's state."""

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from peer import threads
from peer.address import Listen
from peer.engine import Engine, new_name
from peer.errors import UsageError
from peer.network.search import DISCOVERY_WINDOW
from peer.protocol.stack import Stack
from peer.settings import Settings, load_settings
from peer.tensors.manifest import Manifest
from peer.tensors.replica import Replica
from peer.text import listing, log, show_log
from peer.training import guards
from peer.training.checkpoints import Checkpoints, Stateful
from peer.training.choosing import Choice, choose
from peer.training.collective import Collective
from peer.training.driver import Driver
from peer.training.folder import StateFolder
from peer.training.participant import Participant
from peer.training.schedule import Schedule
from peer.training.sites.leader import SiteTrainee
from peer.training.sites.ranks import in_site
from peer.training.sites.shards import Shards
from peer.training.sites.site import Site
from peer.training.stepping import NeighbourRounds, attach
from peer.training.swarm import Swarm
from peer.training.trainee import Trainee
from peer.wire.peer_pb2 import TRAINING, Record

COMPARED_SETTINGS = ("steps", "total_steps", "codec", "local_steps", "max_local_steps")
ALONE = {"peers": (), "peers_file": None, "mdns": False, "listen": Listen("127.0.0.1", 0), "min_peers": 1}


def join(
    model: nn.Module,
    optimizer: Optimizer,
    *,
    run: str | None = None,
    scheduler: LRScheduler | None = None,
    scheduler_every: int = 1,
    extra_state: Mapping[str, Stateful] | None = None,
    resumed_at: int = 0,
    **settings: Any,
) -> Swarm:
    """Start, resume or join a run. From then on, gossip rides on `optimizer.step()`."""
    loaded = load_settings({"run": run, **settings})
    return join_with(
        model, optimizer, loaded, None, scheduler, scheduler_every, extra_state or {}, resumed_at
    )


def join_with(
    model: nn.Module,
    optimizer: Optimizer,
    settings: Settings,
    default_folder: Callable[[], StateFolder] | None,
    scheduler: LRScheduler | None = None,
    scheduler_every: int = 1,
    extra_state: Mapping[str, Stateful] = {},
    resumed_at: int = 0,
) -> Swarm:
    """`join`, for callers that have already read the settings, and have a folder for want of `state_dir`."""
    if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer):
        raise UsageError("join takes a torch.nn.Module and then its torch.optim optimizer")
    if isinstance(scheduler_every, bool) or not isinstance(scheduler_every, int) or scheduler_every < 1:
        raise UsageError(f"scheduler_every: should be a positive whole number, not {scheduler_every!r}")
    show_log(settings.log_format)

    def make_schedule(own_steps: Callable[[], int]) -> Schedule | None:
        return None if scheduler is None else Schedule(scheduler, optimizer, scheduler_every, own_steps)

    def join_as(shards: Shards | None) -> Participant:
        folder = (
            StateFolder(settings.state_dir) if settings.state_dir else default_folder and default_folder()
        )
        return _join(model, optimizer, settings, folder, make_schedule, extra_state, resumed_at, shards)

    return Site(model, optimizer, make_schedule, extra_state, join_as) if in_site(model) else join_as(None)


def _join(
    model: nn.Module,
    optimizer: Optimizer,
    settings: Settings,
    folder: StateFolder | None,
    make_schedule: Callable[[Callable[[], int]], Schedule | None],
    extra_state: Mapping[str, Stateful],
    resumed_at: int,
    shards: Shards | None,
) -> Participant:
    with contextlib.ExitStack() as cleanup:
        if folder:
            cleanup.callback(folder.close)
        choice = choose(settings)
        settings = choice.layout.completed_settings()
        trainee = make_trainee(model, optimizer, settings, choice, time.monotonic, time.thread_time, shards)
        schedule = make_schedule(lambda: trainee.progress.own_steps)
        cleanup.enter_context(guards.sole_owner(model))
        cleanup.enter_context(guards.exit_on_sigterm())
        description = trainee.manifest.describe()
        checkpoints = Checkpoints(trainee, settings, folder, description, extra_state)
        checkpoints.resume(resumed_at)
        if _is_finished(checkpoints, trainee, settings):
            settings = settings.model_copy(update=ALONE)
        else:
            checkpoints.ending = None

        name = settings.name or (folder.name(new_name()) if folder else new_name())
        engine = Engine(settings, name, choice.layout, choice.description, description)
        driver = Driver(engine, trainee, checkpoints, schedule)
        collective = Collective(driver)

        def extend(stack: Stack) -> None:
            driver.stepping = attach(trainee, stack, choice)
            stack.rounds.sits_out = collective.sits_out
            if isinstance(driver.stepping, NeighbourRounds):
                engine.neighbourhood = driver.stepping.neighbourhood

        engine.start(Record(origin=trainee.origin), extend)
        cleanup.callback(engine.close, linger=False)
        if checkpoints.ending is None:
            arrival = _Arrival(driver)
            driver.wait(arrival.is_complete, arrival.describe)
        trainee.begun = True
        driver.publish(role=TRAINING)
        if driver.stepping:
            overlay = engine.stack.overlay
            driver.wait(
                lambda: not trainee.awaited(overlay.complete), lambda: trainee.awaited(overlay.complete) or ""
            )
        driver.training = True
        engine.transport.exporter = trainee.export
        threads.wait(engine.transport.report_training())
        driver.follow_run()
        _say_how_it_began(driver)

        if schedule:
            schedule.take_over()
            cleanup.callback(schedule.give_back)

        if shards is None:  # a site has hooks of its own, on every rank
            cleanup.enter_context(guards.around_steps(optimizer, driver.before_step, driver.after_step))
        return Participant(driver, collective, cleanup.pop_all())


class _Arrival:
    """Whether a new peer may take its first step."""

    def __init__(self, driver: Driver) -> None:
        self._engine = driver.engine
        self._trainee = driver.trainee
        self._resumed = driver.checkpoints.resumed

    def is_complete(self) -> bool:
        engine, settings = self._engine, self._engine.settings
        engine.search.raise_if_refused()
        if self._lacking():
            return False
        if len(engine.members) > 1:
            return self._trainee.holds_run_state(engine.stack.overlay.complete)
        if engine.mesh.links or engine.search.name_is_taken:
            return False
        if engine.search.listed() and not self._has_state():
            return False
        may_be_found = settings.mdns or settings.peers or settings.peers_file or self._resumed
        return not may_be_found or engine.search.age >= DISCOVERY_WINDOW

    def describe(self) -> str:
        engine = self._engine
        if self._trainee.partners.adopting:
            return "the run's state to download"
        if lacking := self._lacking():
            return f"{lacking} more of {engine.settings.min_peers} peers ({engine.search.describe()})"
        if len(engine.members) > 1:
            return f"{listing(engine.members)} to agree on one model"
        return f"a listed peer ({engine.search.describe()})"

    def _has_state(self) -> bool:
        return self._trainee.progress.total > 0

    def _lacking(self) -> int:
        if self._has_state() or self._trainee.census.under_way:
            return 0
        return max(self._engine.settings.min_peers - len(self._engine.members), 0)


def make_trainee(
    model: nn.Module,
    optimizer: Optimizer,
    settings: Settings,
    choice: Choice,
    clock: Callable[[], float],
    work_clock: Callable[[], float],
    shards: Shards | None = None,
) -> Trainee:
    compared = {
        "algorithm": choice.kind,
        **{name: str(getattr(settings, name)) for name in COMPARED_SETTINGS},
    }
    algorithm = choice.algorithm() if choice.algorithm else None
    rest = (optimizer, choice.policy, clock, work_clock, compared, algorithm)
    return SiteTrainee(shards, *rest) if shards else Trainee(Replica(Manifest(model, optimizer)), *rest)


def _is_finished(checkpoints: Checkpoints, trainee: Trainee, settings: Settings) -> bool:
    if checkpoints.ending is None:
        return False
    lengths = ((trainee.progress.step, settings.steps), (trainee.progress.total, settings.total_steps))
    return checkpoints.ending.stopped or any(length and count >= length for count, length in lengths)


def _say_how_it_began(driver: Driver) -> None:
    engine = driver.engine
    run, name, others = engine.identity.run, engine.identity.name, engine.members
    others.remove(name)
    company = f"with {listing(others)}" if others else f"alone ({engine.search.describe()})"
    if driver.checkpoints.ending:
        log.info("run '%s' has already finished, at step %d; `fresh` starts it again", run, driver.step)
    elif driver.donor and driver.marks.skipped_to:
        log.info("%s joined run '%s' at step %d from %s, %s", name, run, driver.step, driver.donor, company)
    elif driver.checkpoints.resumed:
        log.info("%s resumed run '%s' at step %d, %s", name, run, driver.step, company)
    else:
        log.info("%s started run '%s' on %s, %s", name, run, engine.address, company)
    driver.log_differences()
