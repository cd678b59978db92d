"""Real `peer run` processes on loopback, and the latest status of each."""

import contextlib
import json
import multiprocessing
import os
import random
import signal
import socket
import tempfile
import threading
from collections.abc import Mapping
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from peer.address import Address
from peer.errors import PeerError
from peer.network.client import Client
from peer.network.tls import Credentials


def _call_inside(function: str, *arguments: object) -> None:
    from peer.lab import inside  # here, so that the lab's own process never loads torch

    getattr(inside, function)(*arguments)


def start_inside(function: str, *arguments: object) -> BaseProcess:
    """Run a function of `peer.lab.inside` in a new process."""
    if not hasattr(os, "fork"):
        raise PeerError("local swarms need Linux, macOS or WSL")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["peer.lab.inside"])
    process = context.Process(target=_call_inside, args=(function, *arguments))
    usual = tempfile.gettempdir()
    try:
        # The fork server's socket goes in the temporary folder, and a socket's path must be short.
        tempfile.tempdir = usual if len(usual) < 60 else "/tmp"
        process.start()
    finally:
        tempfile.tempdir = usual
    return process


def free_ports(count: int) -> list[int]:
    """Below the ephemeral range, so that no outgoing connection takes a dead peer's port."""
    ports: list[int] = []
    for port in random.SystemRandom().sample(range(15000, 32000), 17000):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            ports.append(port)
        if len(ports) == count:
            return ports
    raise PeerError("there are not enough free ports on 127.0.0.1")


class Daemon:
    """One place in a local swarm. Its process may be killed and started again."""

    def __init__(self, index: int, port: int, folder: Path) -> None:
        self.index = index
        self.address = Address("127.0.0.1", port)
        self.logs = folder / f"peer-{index}"
        self.lives = 0
        self.identities = 0
        self.killed = False
        self.frozen = False
        self.slowness = 1.0
        self.status: dict[str, Any] | None = None  # of this life
        self.process: BaseProcess | None = None
        self._orders: Connection | None = None
        self._leash: Connection | None = None

    @property
    def name(self) -> str:
        return f"peer-{self.index}" + (f".{self.identities + 1}" if self.identities else "")

    @property
    def running(self) -> bool:
        return self.process is not None and not self.killed and self.process.exitcode is None

    def start(
        self,
        arguments: list[str],
        environment: Mapping[str, str],
        folder: Path,
        proxy: str | None,
        step_time: float,
    ) -> None:
        Path(f"{self.logs}.log").touch(0o600)  # it may die before it opens its log
        theirs, self._orders = multiprocessing.Pipe(duplex=False)
        with theirs:
            self.process = start_inside(
                "run_daemon", arguments, dict(environment), folder, self.logs, proxy, step_time, theirs
            )
        self.lives, self.killed, self.frozen, self.status = self.lives + 1, False, False, None
        self.order("slowness", self.slowness)

    def order(self, what: str, value: float) -> None:
        if self._orders is not None and self.running:
            with contextlib.suppress(OSError):
                self._orders.send((what, value))

    def freeze(self, frozen: bool) -> None:
        if frozen and self.running and self.process and self._leash is None:
            theirs, self._leash = multiprocessing.Pipe(duplex=False)
            with theirs:
                start_inside("thaw_if_abandoned", self.process.pid, theirs)
        if self._signal(signal.SIGSTOP if frozen else signal.SIGCONT):
            self.frozen = frozen

    def kill(self) -> None:
        if self._signal(signal.SIGKILL) and self.process is not None:
            self.process.join()
            self.killed, self.frozen = True, False
        if self._orders is not None:
            self._orders.close()
        if self._leash is not None:
            with self._leash, contextlib.suppress(OSError):
                self._leash.send("released")
            self._leash = None

    def result(self) -> dict[str, Any] | None:
        """What `peer run --json` printed."""
        if self.process is None or self.process.exitcode != 0:
            return None
        result: dict[str, Any] = json.loads(Path(f"{self.logs}.out").read_bytes().splitlines()[-1])
        return result

    def log(self) -> str:
        return Path(f"{self.logs}.log").read_text(encoding="utf-8", errors="replace")

    def watch(self, credentials: Credentials, interval: float, stopping: threading.Event) -> None:
        """Keep `status` current. Runs on a thread of its own, since a frozen peer does not answer."""
        while not stopping.wait(interval / 2):
            life = self.lives
            # A new channel after each failure: gRPC's own reconnects back off for too long.
            with contextlib.suppress(PeerError), Client(self.address, credentials) as client:
                while self.running and not stopping.is_set():
                    status = client.status(timeout=max(1.0, 2 * interval))
                    if life == self.lives:
                        self.status = status
                    stopping.wait(interval)

    def _signal(self, number: int) -> bool:
        if not self.running or self.process is None or self.process.pid is None:
            return False
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.process.pid, number)
        return True
