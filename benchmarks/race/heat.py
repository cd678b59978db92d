"""One run of one system: its network, its workers and its faults."""

import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.race.job import PEERS, Job
from benchmarks.race.judge import Judge
from benchmarks.race.launcher import Launcher
from benchmarks.race.network import Link, bytes_sent, network

START_TIMEOUT = 120


class WorkerError(Exception):
    pass


@dataclass(frozen=True)
class Entrant:
    system: str  # a module of `systems`
    settings: dict[str, Any] = field(default_factory=dict)
    lr: float | None = None
    peers: int = PEERS


@dataclass(frozen=True)
class Course:
    link: Link = field(default_factory=Link)
    step_time: float = 0.0
    slowness: float = 1.0  # of the last peer
    restart_every: float | None = None
    steps: int | None = None
    scheduled: bool = False


class Heat:
    def __init__(self, launcher: Launcher, jobs: list[Job], restart_every: float | None) -> None:
        self._launcher = launcher
        self._jobs = jobs
        self._restart_every = restart_every
        self._folder = Path(jobs[0].folder)
        self._workers = [launcher.start(job) for job in jobs]
        self._sent_before = 0.0
        self.judge = Judge(self._folder)
        self.began: float | None = None
        self.restarts = 0

    @property
    def seconds(self) -> float:
        return 0.0 if self.began is None else time.monotonic() - self.began

    def bytes_sent(self) -> float:
        """By the mean peer, since the clock started."""
        return sum(bytes_sent(job.namespace) for job in self._jobs) / len(self._jobs) - self._sent_before

    def start_clock(self) -> None:
        if not self.run_until(lambda: self._all_wrote("ready-{}"), START_TIMEOUT):
            raise WorkerError(f"the peers were not ready after {START_TIMEOUT} s")
        self._sent_before = self.bytes_sent()
        self.began = time.monotonic()
        (self._folder / "go").touch()

    def run_until(self, condition: Callable[[], bool], timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() > deadline:
                return False
            for rank, worker in enumerate(self._workers):
                if worker.ended:
                    log = (self._folder / f"log-{rank}").read_text(errors="replace")
                    raise WorkerError(f"peer {rank} ended:\n{log[-2000:]}")
            if self._restart_every and self.seconds >= (self.restarts + 1) * self._restart_every:
                self._restart(1 + self.restarts % (len(self._jobs) - 1))  # peer 0 is the one evaluated
            time.sleep(0.05)
        return True

    def finish(self, timeout: float) -> None:
        if not self.run_until(lambda: self._all_wrote("final-{}.json"), timeout):
            raise WorkerError(f"the run had not ended after {timeout:.0f} s")

    def stop(self) -> None:
        for worker in self._workers:
            worker.kill()

    def _restart(self, rank: int) -> None:
        self._workers[rank].kill()
        while not self._workers[rank].ended:
            time.sleep(0.005)
        self.restarts += 1
        self._workers[rank] = self._launcher.start(replace(self._jobs[rank], life=self.restarts))

    def _all_wrote(self, pattern: str) -> bool:
        return all((self._folder / pattern.format(job.rank)).exists() for job in self._jobs)


class Stadium(ExitStack):
    """Keeps a launcher for each system between runs."""

    def __init__(self, pythons: Callable[[str], str], keep: Path | None = None) -> None:
        super().__init__()
        self._pythons = pythons
        self._keep = keep
        self._launchers: dict[str, Launcher] = {}

    @contextmanager
    def heat(self, entrant: Entrant, course: Course, seed: int) -> Iterator[Heat]:
        """Yields once every peer is ready to step and the clock has started."""
        if entrant.system not in self._launchers:
            self._launchers[entrant.system] = Launcher(self._pythons(entrant.system), entrant.system)
            self.callback(self._launchers[entrant.system].close)
        with ExitStack() as stack:
            if self._keep:
                self._keep.mkdir(parents=True, exist_ok=True)
                folder = tempfile.mkdtemp(prefix=time.strftime(f"%H%M%S-{entrant.system}-"), dir=self._keep)
            else:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="race-"))
            secret = secrets.token_hex(32)
            jobs = [
                Job(
                    **vars(entrant),
                    seed=seed,
                    rank=rank,
                    life=0,
                    namespace=namespace,
                    folder=str(Path(folder).absolute()),
                    secret=secret,
                    step_time=course.step_time,
                    slowness=course.slowness if rank == PEERS - 1 else 1.0,
                    steps=course.steps,
                    scheduled=course.scheduled,
                )
                for rank, namespace in enumerate(stack.enter_context(network(entrant.peers, course.link)))
            ]
            heat = Heat(self._launchers[entrant.system], jobs, course.restart_every)
            stack.callback(heat.stop)
            heat.start_clock()
            yield heat
