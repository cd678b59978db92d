"""The demo: one scenario, and the two baselines that its result is set beside."""

import multiprocessing
from collections.abc import Callable
from typing import Any

from peer.lab.daemons import start_inside
from peer.lab.scenario import Scenario, parse_scenario
from peer.lab.trial import Trial
from peer.lab.verdict import report
from peer.tasks.task import Options, Shard

# Padded steps make it slow enough to watch. The first peer dies, to show that it is nobody special.
SCENARIO = """\
steps 2000
step-time 8ms
flags --device cpu
expect accuracy >= 0.95
at 20% kill 0 for 20%
"""


def demo_scenario(peers: int) -> Scenario:
    return parse_scenario(SCENARIO, peers=peers)


def run_demo(trial: Trial, on_tick: Callable[[], None]) -> dict[str, Any]:
    scenario, baselines = trial.scenario, {}
    for name, shard in (("alone", Shard(0, scenario.peers)), ("central", Shard())):
        reader, writer = multiprocessing.Pipe(duplex=False)
        with writer:
            baselines[name] = (
                start_inside("run_alone", scenario.task, Options(shard), scenario.steps, writer),
                reader,
            )
    try:
        trial.run(on_tick)
        return {
            **report(trial),
            "baselines": {name: reader.recv() for name, (_, reader) in baselines.items()},
        }
    finally:
        for process, reader in baselines.values():
            process.kill()
            process.join()
            reader.close()
