"""soak.py CONDITION [MINUTES]: four healthy peers under strain. None may be evicted, and nothing may leak."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from peer.lab.scenario import parse_scenario
from peer.lab.trial import Trial

CONDITIONS = {
    "busy": "",
    "distant": "at 0s delay 150ms",
    "saturated": "at 0s bandwidth 256kbit/s\nflags --codec none",
}
WARM_UP = 0.2  # of the time; allocators take a while to reach their working size
MOST_GROWTH = 1.03


class TimeIsUp(Exception):
    pass


def main(condition: str, minutes: float = 10) -> int:
    readings: dict[int, list[tuple[int, int]]] = {}

    def read() -> None:
        if trial.seconds >= 60 * minutes:
            raise TimeIsUp
        if trial.seconds >= 60 * minutes * WARM_UP and int(trial.seconds) not in readings:
            processes = [psutil.Process(daemon.process.pid) for daemon in trial.daemons]
            readings[int(trial.seconds)] = [(p.memory_info().rss, p.num_fds()) for p in processes]

    with contextlib.ExitStack() as stack:
        for _ in range(2 * (os.cpu_count() or 1) if condition == "busy" else 0):
            spin = f"import time\nend = time.time() + {60 * minutes + 60}\nwhile time.time() < end: pass"
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", spin])).kill)
        scenario = parse_scenario(
            f"steps 100000000\nstep-time 50ms\nflags --device cpu\n{CONDITIONS[condition]}"
        )
        trial = Trial(scenario, Path(stack.enter_context(tempfile.TemporaryDirectory())), isolated=True)
        trial.sample_interval = 2.0
        with contextlib.suppress(TimeIsUp):
            trial.run(read)
        evictions = sum(daemon.log().count("lost ") for daemon in trial.daemons)
    pairs = list(zip(readings[min(readings)], readings[max(readings)], strict=True))
    growth, descriptors = (
        max(end[0] / start[0] for start, end in pairs),
        max(end[1] - start[1] for start, end in pairs),
    )
    last = trial.samples[-1]
    print(
        f"{condition}: {last.seconds:.0f} s, step {trial.step}, {last.status['exchanges']} exchanges and "
        f"{8e-3 * last.status['bytes_sent'] / last.seconds:.0f} kbit/s a peer; {evictions} evictions, "
        f"memory {growth - 1:+.2%}, descriptors {descriptors:+d}"
    )
    return int(bool(evictions or growth > MOST_GROWTH or descriptors > 0 or trial.stalled))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], *map(float, sys.argv[2:])))
