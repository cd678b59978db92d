"""The table of a results file: medians over the seeds, and ratios to `peer` on its defaults."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

Result = dict[str, Any]
MOST_LOST = 0.05  # of a run's time, to passes that overran their padding


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(map(str, row)), "|")


def median_seconds(results: Sequence[Result]) -> tuple[float, bool]:
    """The median, and whether it is only a lower bound, as it is when a miss could change it."""
    least = statistics.median(result["seconds"] or result["ran"] for result in results)
    return least, least != statistics.median(result["seconds"] or math.inf for result in results)


def describe(result: Result) -> str:
    if "error" in result:
        return "failed"
    if result["seconds"] is None:
        return f"over {result['ran']:.0f}"
    busy = result.get("lost", 0) > MOST_LOST * result["seconds"]
    return f"{result['seconds']:.1f}" + (" (busy machine)" if busy else "")


def report(results: Iterable[Result]) -> None:
    """A later result replaces an earlier one of the same condition, system and seed."""
    latest: dict[str, dict[str, dict[int, Result]]] = {}
    for result in results:
        latest.setdefault(result["condition"], {}).setdefault(result["system"], {})[result["seed"]] = result
    header = ["Condition", "System", "Median seconds", "Ratio to peer", "Each seed", "Steps"]
    print_table(
        [*header, "Exchanges a step", "Share of link"],
        (
            [condition, system, *_cells(seeds, systems.get("peer", {}))]
            for condition, systems in latest.items()
            for system, seeds in systems.items()
        ),
    )


def _cells(seeds: dict[int, Result], ours: dict[int, Result]) -> list[str]:
    results = [seeds[seed] for seed in sorted(seeds)]
    seconds, bound = median_seconds(results)
    over, ratio = "over " if bound else "", "-"
    if seeds.keys() <= ours.keys():
        our_seconds, our_bound = median_seconds([ours[seed] for seed in seeds])
        ratio = "-" if our_bound or not seconds else f"{over}{seconds / our_seconds:.2f}"
    arrived = [result for result in results if result["seconds"]]
    exchanges = [result["exchanges"] / result["steps"] for result in arrived if "exchanges" in result]
    shares = [result["link_share"] for result in results if "link_share" in result]
    return [
        f"{over}{seconds:.1f}" if seconds else "-",
        ratio,
        ", ".join(map(describe, results)),
        _median([result["steps"] for result in arrived], ".0f"),
        _median(exchanges, ".2f"),
        _median(shares, ".0%"),
    ]


def _median(values: list[float], style: str) -> str:
    return format(statistics.median(values), style) if values else "-"
