"""Runs a scenario on real daemons, and keeps a record of what happened."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peer.errors import UsageError
from peer.lab.daemons import Daemon, free_ports
from peer.lab.relay import Relay
from peer.lab.scenario import LINK_FAULTS, Fault, Scenario
from peer.network.secret import new_secret
from peer.network.tls import derive_credentials

TICK = 0.05
PATIENCE = 120.0  # seconds without a step, beyond the step's own time, before a run counts as stalled
DAMAGE = {"nan": math.nan, "explode": 1e6}


@dataclass(frozen=True)
class Event:
    seconds: float
    step: int
    text: str
    is_fault: bool = False


@dataclass(frozen=True)
class Sample:
    seconds: float
    peer: int
    life: int
    status: dict[str, Any]  # without the member table
    members: int


class Trial:
    def __init__(self, scenario: Scenario, folder: Path, seed: int = 0, isolated: bool = False) -> None:
        """With `isolated`, the user's peer.toml and PEER_* variables do not apply."""
        self.scenario = scenario
        self.folder = folder
        self.daemons = [Daemon(index, port, folder) for index, port in enumerate(free_ports(scenario.peers))]
        self.pending = list(scenario.faults)
        self.timeline: list[Event] = []
        self.samples: list[Sample] = []
        self.sample_interval = max(0.2, scenario.peers**2 / 500)  # each status lists all members
        self.step = 0
        self.stalled = False
        self._seed = seed
        self._secret = new_secret()
        self._working_folder = folder if isolated else Path.cwd()
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if not name.upper().startswith("PEER_" if isolated else "PEER_SECRET")
            and name.lower() != "no_proxy"  # it would bypass the relay
        }
        self._environment.update(PEER_SECRET=self._secret, XDG_CACHE_HOME=str(folder))
        self._relay: Relay | None = None
        self._began_at: float | None = None
        self._sampled: dict[int, dict[str, Any]] = {}
        self._returning: set[int] = set()

    @property
    def seconds(self) -> float:
        """Since the first step."""
        return 0.0 if self._began_at is None else time.monotonic() - self._began_at

    def run(self, on_tick: Callable[[], None] = lambda: None) -> None:
        with self._running():
            moved_at, own_steps = time.monotonic(), 0
            while any(daemon.running for daemon in self.daemons) or self._awaits_restart():
                self._observe()
                self._inject_due()
                self._check_start()
                on_tick()
                steps = sum(status["own_steps"] for status in self._sampled.values())
                if steps != own_steps or any(
                    not fault.at.is_share for fault in self.pending if self._began_at
                ):
                    moved_at, own_steps = time.monotonic(), steps
                elif time.monotonic() - moved_at > PATIENCE + 10 * self.scenario.step_time:
                    self.stalled = True
                    break
                time.sleep(TICK)
            self._check_start()

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with contextlib.ExitStack() as cleanup:
            if self.scenario.shapes_links:
                self._relay = Relay([daemon.address.port for daemon in self.daemons])
                cleanup.callback(self._relay.close)
            (self.folder / "peers.txt").write_text("".join(f"{daemon.address}\n" for daemon in self.daemons))
            self._inject_due()
            stopping, credentials = threading.Event(), derive_credentials(self._secret)
            for daemon in self.daemons:
                watcher = threading.Thread(
                    target=daemon.watch, args=(credentials, self.sample_interval, stopping)
                )
                watcher.start()
                cleanup.callback(watcher.join)
            cleanup.callback(stopping.set)
            for daemon in self.daemons:
                cleanup.callback(daemon.kill)
                self._start(daemon)
            yield

    def _start(self, daemon: Daemon) -> None:
        scenario = self.scenario
        flags = {
            "seed": self._seed + 1000 * daemon.lives + daemon.index,
            "checkpoint-every": "1s",
            "shard": f"{daemon.index}/{scenario.peers}",
            "steps": scenario.steps,
            "step-time": f"{scenario.step_time:f}",
            "run": "lab",
            "name": daemon.name,
            "state-dir": self.folder / f"{daemon.name}.state",
            "listen": daemon.address,
            "advertise": daemon.address,
            "peers": daemon.address,
            "peers-file": self.folder / "peers.txt",
        }
        arguments = ["run", scenario.task, *(f"--{name}={value}" for name, value in flags.items())]
        arguments += ["--no-mdns", "--no-fresh", "--json", *scenario.flags]
        proxy = self._relay.proxies[daemon.index] if self._relay else None
        daemon.start(arguments, self._environment, self._working_folder, proxy, scenario.step_time)

    def _check_start(self) -> None:
        """A daemon that cannot even start would keep the others waiting for it."""
        for daemon in self.daemons:
            if self._began_at is None and daemon.process and daemon.process.exitcode and not daemon.killed:
                cause = (daemon.log().strip().splitlines() or ["no output"])[-1].removeprefix("peer: error: ")
                raise UsageError(f"{daemon.name} could not start: {cause}")

    def _awaits_restart(self) -> bool:
        restarts = [fault for fault in self.pending if fault.kind == "restart" and not fault.at.is_share]
        return bool(restarts) and all(daemon.killed for daemon in self.daemons)

    def _observe(self) -> None:
        for daemon in self.daemons:
            status = daemon.status
            if status is None or status is self._sampled.get(daemon.index) or not daemon.running:
                continue
            self._sampled[daemon.index] = status
            if not status["own_steps"]:
                continue
            self._began_at = self._began_at or time.monotonic()
            self.step = max(self.step, status["step"])
            figures = {name: value for name, value in status.items() if name != "members"}
            self.samples.append(
                Sample(self.seconds, daemon.index, daemon.lives, figures, len(status["members"]))
            )
            if daemon.index in self._returning:
                self._returning.remove(daemon.index)
                text = f"{daemon.name} is training again, at step {status['step']}"
                self.timeline.append(Event(self.seconds, self.step, text))

    def _inject_due(self) -> None:
        share = self.step / self.scenario.steps
        for fault in list(self.pending):
            # Before the first step, only the conditions that hold from the start.
            early = fault.at.value == 0 and fault.kind in ("delay", "bandwidth", "nat", "slow")
            if early or (self._began_at and fault.at.value <= (share if fault.at.is_share else self.seconds)):
                self.pending.remove(fault)
                self._inject(fault)
                self.timeline.append(Event(self.seconds, self.step, fault.text, is_fault=True))
                if ending := fault.ending(self.seconds, share):
                    self.pending.append(ending)

    def _inject(self, fault: Fault) -> None:
        if fault.kind in (*LINK_FAULTS, "heal"):
            if (relay := self._relay) and fault.kind != "heal":
                relay.faults += (fault,)
            elif relay:
                relay.faults = tuple(other for other in relay.faults if fault.undoes not in (None, other))
            return
        for daemon in (self.daemons[index] for index in sorted(fault.groups[0])):
            if fault.kind in ("kill", "restart"):
                daemon.kill()
            if fault.kind == "restart":
                daemon.identities += fault.fresh
                self._start(daemon)
                self._returning.add(daemon.index)
            elif fault.kind in ("freeze", "thaw"):
                daemon.freeze(fault.kind == "freeze")
            elif fault.kind in ("slow", "recover"):
                daemon.slowness = fault.amount if fault.kind == "slow" else 1.0
                daemon.order("slowness", daemon.slowness)
            elif fault.kind in DAMAGE:
                daemon.order("damage", DAMAGE[fault.kind])
