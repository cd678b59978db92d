"""Forks workers from a process that has done the imports, so that a restart costs every system the same."""

import ctypes
import json
import os
import select
import signal
import socket
import subprocess
import sys
import traceback
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from benchmarks.race import worker
from benchmarks.race.job import Job, address, text_task

CLONE_NEWNET, CLONE_NEWUTS = 0x40000000, 0x04000000


class Process:
    """A worker and its process group. The launcher reaps none, so the id cannot pass to another process."""

    def __init__(self, pid: int) -> None:
        self._pid = pid

    @property
    def ended(self) -> bool:
        handle = os.pidfd_open(self._pid)
        try:
            return bool(select.select([handle], [], [], 0)[0])
        finally:
            os.close(handle)

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)


class Launcher:
    def __init__(self, python: str, system: str) -> None:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PEER_")} | {
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "OMP_NUM_THREADS": "1",
            "MKL_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "eth0",
            "HIVEMIND_MEMORY_SHARING_STRATEGY": "file_descriptor",  # or each kill would litter /dev/shm
        }
        self._process = subprocess.Popen(
            ["unshare", "--net", python, "-m", __name__, system, worker.task_digest()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            text=True,
            start_new_session=True,  # it must outlive a Ctrl-C, to end the workers
        )

    def start(self, job: Job) -> Process:
        assert self._process.stdout
        print(json.dumps(asdict(job)), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError(f"cannot start {job.system}")
        return Process(int(answer))

    def close(self) -> None:
        self._process.communicate()


def enter(job: Job) -> None:
    os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(job.path(f"log-{job.rank}"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(job.folder)  # no peer.toml is read
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/run/netns", job.namespace).open() as namespace:
        if libc.setns(namespace.fileno(), CLONE_NEWNET) or libc.unshare(CLONE_NEWUTS):
            raise OSError(ctypes.get_errno(), f"cannot enter {job.namespace}")
    socket.sethostname(address(job.rank))  # torchft tells the others its host's name


def serve(system: str, task_digest: str) -> None:
    """Starts a worker for each line of standard input, and ends them all when it closes."""
    train = import_module(f"benchmarks.race.systems.{system}").train
    if worker.task_digest() != task_digest:
        sys.exit(f"{sys.executable} builds another task: make every venv from one Python and one torch")
    task = text_task()
    task.loss(next(iter(task.batches))).backward()
    task.optimizer.step()  # torch imports much on first use
    children = []
    try:
        for line in sys.stdin:
            job = Job(**json.loads(line))
            if (pid := os.fork()) == 0:
                try:
                    enter(job)
                    worker.work(job, train)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)  # a worker that succeeds waits to be killed
            os.setpgid(pid, pid)
            children.append(Process(pid))
            print(pid, flush=True)
    finally:
        for child in children:
            child.kill()


if __name__ == "__main__":
    serve(*sys.argv[1:])
