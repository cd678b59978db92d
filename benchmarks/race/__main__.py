"""Times how long each system takes to reach the held-out loss that DDP has at a fixed token budget."""

import itertools
import json
import sys
from pathlib import Path

from benchmarks.average import machine
from benchmarks.race.entrants import ENTRANTS, make_parser, open_stadium, parse_entrant
from benchmarks.race.heat import WorkerError
from benchmarks.race.table import Result, describe, report
from benchmarks.race.timing import Timer, courses
from benchmarks.race.worker import task_digest

SYSTEMS = ["peer", "streaming", "diloco", "hivemind", "torchft", "ddp", "alone"]
NO_RESTARTS = ("ddp", "diloco")  # a lost peer ends their run


def read(path: Path, recipe: str) -> list[Result]:
    results = map(json.loads, path.read_text().splitlines()) if path.exists() else []
    return [result for result in results if result["recipe"] == recipe]


def our_seconds(results: list[Result], condition: str, seed: int) -> float | None:
    seconds = {(r["system"], r["condition"], r["seed"]): r["seconds"] for r in results}
    return seconds.get(("peer", condition, seed))


def main() -> int:
    parser = make_parser(__doc__, SYSTEMS, steps=400)
    add = parser.add_argument
    add("--conditions", nargs="+", choices=list(courses(1)), default=["base"], help="where they run")
    add("--seeds", type=int, nargs="+", default=[1, 2, 3], help="seed 0 was used for tuning")
    add("--cap", type=float, default=240, help="seconds after which a run is stopped")
    add("--give-up", type=float, default=3, help="stop a run at this many times the time of `peer`")
    add("--results", type=Path, default=Path("build/race.jsonl"), help="each result is appended here")
    add("--cache", type=Path, default=Path("build/race-cache.jsonl"), help="for what needs no clock")
    args = parser.parse_args()
    stadium, failed = open_stadium(parser, args), False
    recipe = f"task {task_digest()}, {args.steps} steps of {args.step_time:g} s"
    for path in (args.results, args.cache):
        path.parent.mkdir(parents=True, exist_ok=True)
    with stadium:
        timer = Timer(stadium, args.cache, ENTRANTS["ddp"], args.steps)
        for seed, condition, system in itertools.product(args.seeds, args.conditions, args.systems):
            entrant, course = parse_entrant(system), courses(args.step_time)[condition]
            if course.restart_every and entrant.system in NO_RESTARTS:
                continue
            ours = system != "peer" and our_seconds(read(args.results, recipe), condition, seed)
            cap = min(args.cap, args.give_up * ours) if ours else args.cap
            result: Result = {"system": system, "condition": condition, "seed": seed, "recipe": recipe}
            result |= {"target": timer.target(seed), "settings": entrant.settings, "lr": entrant.lr}
            try:
                result |= timer.time(entrant, course, seed, cap)
            except WorkerError as error:
                print(error, file=sys.stderr)
                result |= {"seconds": None, "ran": 0, "error": str(error)}
                failed = True
            if course.link.bits_a_second and "bytes_sent" in result:
                result["link_share"] = 8 * result["bytes_sent"] / result["ran"] / course.link.bits_a_second
            print(f"{system}, {condition}, seed {seed}: {describe(result)}", file=sys.stderr)
            with args.results.open("a") as file:
                print(json.dumps(result), file=file)
    print("{cpu}, {cores} cores, {os}, Python {python}".format_map(machine()), recipe, "", sep="\n")
    report(read(args.results, recipe))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
