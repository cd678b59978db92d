"""Step rate and accuracy under each kind of fault, beside a run with none. Arguments pick scenarios."""

import itertools
import sys
import tempfile
from pathlib import Path

from peer.lab.scenario import parse_scenario
from peer.lab.trial import Trial
from peer.lab.verdict import report

TASKS = Path(__file__).with_name("tasks.py")
COMMON = f"task {TASKS}:sgd\nsteps 2000\nstep-time 15ms\nflags --device cpu\nexpect accuracy >= 0.95\n"
SLOW = "at 0s slow 3 10x\nat 0s nat 2,3\n"
SCENARIOS = {
    "none": "",
    "kill-every-5s": "".join(f"at {2 + 5 * turn}s kill {turn % 4} for 2s\n" for turn in range(6)),
    "all-replaced": "".join(
        f"at {3 + 5 * peer}s kill {peer}\nat {5 + 5 * peer}s restart {peer} fresh\n" for peer in range(4)
    ),
    "short-partition": "at 5s partition 0,1 | 2,3 for 2s",
    "long-partition": "at 2s partition 0,1 | 2,3 for 20s",
    "all-killed": "at 10s kill all for 2s",
    "slow-nat-sgd": SLOW,
    "slow-nat-adam": f"{SLOW}task {TASKS}:adam",
    "nan": "at 10s nan 1",
    "millionfold": "at 10s explode 1",
    "32-peers": "peers 32\nstep-time 50ms\nsteps 600",
}


def step_rates(trial: Trial) -> list[float]:
    """Each peer's own steps a second while it was alive."""
    rates = []
    for daemon in trial.daemons:
        own = [sample for sample in trial.samples if sample.peer == daemon.index]
        lives = [list(samples) for _, samples in itertools.groupby(own, lambda sample: sample.life)]
        steps = sum(life[-1].status["own_steps"] - life[0].status["own_steps"] for life in lives)
        rates.append(steps / sum(life[-1].seconds - life[0].seconds for life in lives))
    return rates


def longest_without_exchange(trial: Trial) -> float:
    since: dict[tuple[int, int, int], float] = {}
    return max(
        sample.seconds
        - since.setdefault((sample.peer, sample.life, sample.status["exchanges"]), sample.seconds)
        for sample in trial.samples
    )


def recovery(trial: Trial) -> str:
    struck = trial.timeline[0].seconds
    after = [sample for sample in trial.samples if sample.seconds > struck]
    others = min(sample.status["metrics"]["accuracy"] for sample in after if sample.peer != 1)
    healed = next(
        int(line.split("at step ")[1].split(":")[0])
        for line in trial.daemons[1].log().splitlines()
        if "took" in line
    )
    back = next(sample.seconds for sample in after if sample.peer == 1 and sample.status["step"] > healed)
    return f"; training again within {back - struck:.2f} s, the others never below {others:.3f}"


def main(names: list[str]) -> int:
    failures = 0
    for name in names or SCENARIOS:
        with tempfile.TemporaryDirectory() as folder:
            trial = Trial(parse_scenario(COMMON + SCENARIOS[name]), Path(folder), isolated=True)
            trial.run()
            outcome = report(trial)
            failed = [
                f"{check['claim']} ({check['detail']})" for check in outcome["checks"] if not check["ok"]
            ]
            if not outcome["peers"]:
                print(f"{name}: FAILED {', '.join(failed)}")
                return 1
            metrics, rates = outcome["peers"][0]["metrics"], step_rates(trial)
            shown = rates if len(rates) <= 4 else [min(rates), max(rates)]
            print(
                f"{name}: {'FAILED ' + ', '.join(failed) if failed else 'ok'}; "
                f"accuracy {metrics['accuracy']:.3f} "
                f"({metrics['last_classes']:.3f} on peer 3's classes); "
                f"steps/s {' '.join(f'{rate:.1f}' for rate in shown)}; "
                f"at most {longest_without_exchange(trial):.1f} s without an exchange"
                + (recovery(trial) if name in ("nan", "millionfold") else ""),
                flush=True,
            )
            failures += bool(failed)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
