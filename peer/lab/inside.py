"""What runs inside a lab process: `peer run`, and the faults that only its own process can cause.

The fork server imports this once, so that each daemon starts in milliseconds, with torch already loaded.
"""

import contextlib
import importlib
import os
import runpy
import signal
import sys
import threading
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from peer.network import rpc
from peer.tasks.runner import train_alone
from peer.tasks.task import Options, build_task

importlib.import_module("torch._dynamo")  # every optimizer loads it, which takes seconds


class _Saboteur:
    def __init__(self, step_time: float) -> None:
        self.slowness = 1.0
        self.damage: float | None = None
        self._step_time = step_time
        self._resumed_at = (time.monotonic(), time.thread_time())

    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        if (factor := self.damage) is not None:
            self.damage = None
            for group in optimizer.param_groups:
                for weight in group["params"]:
                    if weight.requires_grad:
                        weight.data.mul_(factor)
        if self.slowness > 1:
            # Processor time, so that waiting for a busy machine is not multiplied too.
            usual = max(time.thread_time() - self._resumed_at[1], self._step_time)
            time.sleep(max(self._resumed_at[0] + usual * self.slowness - time.monotonic(), 0.0))
        self._resumed_at = (time.monotonic(), time.thread_time())

    def obey(self, orders: Connection) -> None:
        try:
            while True:
                setattr(self, *orders.recv())
        except (EOFError, OSError):
            os._exit(1)  # the lab is gone, and must leave nothing behind


def run_daemon(
    arguments: list[str],
    environment: Mapping[str, str],
    folder: Path,
    logs: Path,
    proxy: str | None,
    step_time: float,
    orders: Connection,
) -> None:
    os.setpgid(0, 0)  # Ctrl-C is for the lab, which ends its daemons itself
    for descriptor, suffix in ((1, ".out"), (2, ".log")):
        os.dup2(os.open(f"{logs}{suffix}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    if proxy:
        rpc.dial_through(proxy)
    torch.set_num_threads(1)  # the daemons share this machine's cores
    saboteur = _Saboteur(step_time)
    register_optimizer_step_post_hook(saboteur.after_step)
    threading.Thread(target=saboteur.obey, args=(orders,), daemon=True).start()
    sys.argv = ["peer", *arguments]
    runpy.run_module("peer", run_name="__main__")


def thaw_if_abandoned(process: int, leash: Connection) -> None:
    """A frozen daemon cannot notice that the lab has been killed."""
    os.setpgid(0, 0)
    with contextlib.suppress(EOFError, OSError):
        leash.recv()
        return
    with contextlib.suppress(ProcessLookupError):
        os.kill(process, signal.SIGCONT)


def run_alone(task: str, options: Options, steps: int, result: Connection) -> None:
    os.setpgid(0, 0)
    result.send(train_alone(build_task(task, options), steps))
