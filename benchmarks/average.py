"""Times how long peers on 127.0.0.1 take to average one tensor, with peer, hivemind and gloo."""

import argparse
import json
import os
import platform
import re
import secrets
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

SYSTEMS = ["peer", "hivemind", "gloo"]
WORKER = Path(__file__).with_name("average_worker.py")
TIMEOUT = 60  # Seconds that a system has to meet or to average. The driver waits twice that for a reply.
TOLERANCE = 1e-5  # On data in [0, 1): above float32 rounding, below the error of any 16-bit codec.


@dataclass
class Result:
    system: str
    megabytes: float
    peers: int
    tensors: int
    seconds: list[float] = field(default_factory=list)  # Correct rounds only, without the warm-up.
    median: float | None = None
    wrong: int = 0
    failed: int = 0
    versions: dict[str, str] = field(default_factory=dict)

    def log(self, message: str) -> None:
        print(f"{self.system}, {self.megabytes:g} MB, {self.peers} peers: {message}", file=sys.stderr)


def gather(workers: list[Connection]) -> list[Any]:
    deadline = time.monotonic() + 2 * TIMEOUT
    for rank, worker in enumerate(workers):
        if not worker.poll(max(0, deadline - time.monotonic())):
            raise TimeoutError(f"no reply from worker {rank}")
    return [worker.recv() for worker in workers]


def ask(workers: list[Connection], message: object) -> list[Any]:
    for worker in workers:
        worker.send(message)
    return gather(workers)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def end(process: subprocess.Popen[bytes]) -> None:
    """Ends a worker and its whole process group, which holds hivemind's forks and its p2pd."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(5)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait(TIMEOUT)


@contextmanager
def start(python: str, result: Result) -> Iterator[list[Connection]]:
    workers: list[Connection] = []
    with ExitStack() as stack:
        job = {
            "system": result.system,
            "peers": result.peers,
            "elements": round(result.megabytes * 1e6 / 4),
            "tensors": result.tensors,
            "secret": secrets.token_hex(32),
            "folder": stack.enter_context(tempfile.TemporaryDirectory()),
            "timeout": TIMEOUT,
        }
        env = {name: value for name, value in os.environ.items() if not name.startswith("PEER_")}
        for rank, port in enumerate(free_ports(result.peers)):
            ours, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(
                    [python, WORKER.resolve(), str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=sys.stderr,
                    cwd=job["folder"],  # No peer.toml is read, and no PEER_ variable: the defaults.
                    env=env | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"},
                    start_new_session=True,
                )
            stack.callback(end, process)
            ours.send(job | {"rank": rank, "port": port})
            workers.append(ours)
        try:
            yield workers
        finally:
            for worker in workers:
                worker.close()  # The signal to shut down.


def measure(python: str, result: Result, rounds: int) -> None:
    left = rounds + 1
    try:
        with start(python, result) as workers:
            first_address = gather(workers)[0]
            result.versions = ask(workers, first_address)[0]
            for round_ in range(rounds + 1):
                name = f"round {round_}" if round_ else "warm-up"
                ask(workers, round_)
                began = time.perf_counter()
                failures = [failure for failure in ask(workers, "go") if failure]
                seconds = time.perf_counter() - began
                errors = [error for error in ask(workers, "check") if not error <= TOLERANCE]  # NaN too
                left -= 1
                if failures:
                    result.failed += 1
                    result.log(f"{name} failed: {failures[0]}")
                elif errors:
                    result.wrong += 1
                    result.log(f"{name} is wrong on {len(errors)} peers, by up to {max(errors):.2g}")
                else:
                    result.log(f"{name} took {seconds:.3f} s")
                    if round_:
                        result.seconds.append(seconds)
    except (EOFError, OSError) as error:
        result.failed += left
        result.log(f"lost a worker with {left} rounds to go: {error!r}")
    result.median = statistics.median(result.seconds) if result.seconds else None


def machine() -> dict[str, object]:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError):
        if model := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            cpu = model[1]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {"cpu": cpu, "cores": cores, "os": platform.platform(), "python": platform.python_version()}


def report(results: list[Result]) -> None:
    print("{cpu}, {cores} cores, {os}, Python {python}".format_map(machine()))
    for system, versions in {r.system: r.versions for r in results if r.versions}.items():
        print(f"{system}: {', '.join(map(' '.join, versions.items()))}")
    ours = {(r.megabytes, r.peers): r.median for r in results if r.system == "peer"}
    row = "| {:>6} | {:>5} | {:8} | {:28} | {:>13} | {:>5} | {:>5} | {:>6} |".format
    header = row(
        "MB", "Peers", "System", "Median seconds (min to max)", "Ratio to peer", "Timed", "Wrong", "Failed"
    )
    print("", header, re.sub(r"[^|]", "-", header), sep="\n")
    for r in results:
        base = ours.get((r.megabytes, r.peers))
        seconds = f"{r.median:.3f} ({min(r.seconds):.3f} to {max(r.seconds):.3f})" if r.median else "-"
        ratio = f"{r.median / base:.2f}" if r.median and base else "-"
        print(row(f"{r.megabytes:g}", r.peers, r.system, seconds, ratio, len(r.seconds), r.wrong, r.failed))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hivemind-python", metavar="PATH", help="the Python of a venv that has hivemind")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100], help="tensor sizes (100)")
    parser.add_argument("--peers", type=int, nargs="+", default=[2, 4], help="peer counts (2 4)")
    parser.add_argument("--tensors", type=int, default=1, help="hand peer the data in this many parts (1)")
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds after the warm-up (5)")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS, help="(all)")
    parser.add_argument("--json", action="store_true", help="end with one JSON object on a line of its own")
    args = parser.parse_args()
    if min(args.peers) < 2 or args.rounds < 1 or not all(4e-6 <= size < 1e6 for size in args.megabytes):
        parser.error("needs at least 2 peers, 1 round and a size from 4 bytes to 1 TB")
    pythons = dict.fromkeys(SYSTEMS, sys.executable)
    if "hivemind" in args.systems:
        if not (python := shutil.which(args.hivemind_python or "")):
            parser.error("--hivemind-python must name a Python that has hivemind: see benchmarks/README.md")
        pythons["hivemind"] = str(Path(python).absolute())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Unwinds, so that the workers are ended.

    results = [
        Result(system, size, n, args.tensors)
        for size in args.megabytes
        for n in args.peers
        for system in args.systems
    ]
    for result in results:
        measure(pythons[result.system], result, args.rounds)
    ok = all(r.seconds and not (r.system == "peer" and (r.wrong or r.failed)) for r in results)
    report(results)
    if args.json:
        print(json.dumps({"ok": ok, "machine": machine(), "results": [asdict(r) for r in results]}))
    return 0 if ok else 1


if __name__ == "__main__":
    sys.exit(main())
