"""Whether a swarm came through its scenario."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from peer.lab.trial import Trial
from peer.text import listing


@dataclass(frozen=True)
class Check:
    claim: str
    ok: bool
    detail: str


def report(trial: Trial) -> dict[str, Any]:
    """What `peer chaos --json` prints."""
    results = [result for daemon in trial.daemons if (result := daemon.result())]
    checks = list(_checks(trial, results))
    return {
        "ok": all(check.ok for check in checks),
        "peers": results,
        "checks": [asdict(check) for check in checks],
        "timeline": [asdict(event) for event in trial.timeline],
        "seconds": round(trial.seconds, 1),
    }


def _checks(trial: Trial, results: list[dict[str, Any]]) -> Iterator[Check]:
    missed = [f"{fault.text} (at {fault.at})" for fault in trial.pending]
    happened = sum(event.is_fault for event in trial.timeline)
    yield Check(
        "every fault happened",
        not missed,
        f"the run ended before {listing(missed)}" if missed else f"{happened} events",
    )

    names = sorted(result["name"] for result in results)
    failed = [daemon.name for daemon in trial.daemons if not daemon.killed and daemon.name not in names]
    problem = "the run stalled" if trial.stalled else f"{listing(failed)} failed" if failed else ""
    problem = problem or ("" if results else "no peer was left")
    yield Check("the peers left alive finished", not problem, problem or f"{len(results)} exited with 0")

    noisy = [daemon.name for daemon in trial.daemons if "Traceback" in daemon.log()]
    yield Check("no peer printed a traceback", not noisy, listing(noisy))
    if not results:
        return

    digests = {result["digest"][:12] for result in results}
    together = all(result["participants"] == names for result in results)
    detail = f"digest {listing(digests)}" + ("" if together else ", from different final averages")
    yield Check("they ended with one model", len(digests) == 1 and together, detail)

    for expected in trial.scenario.expectations:
        values = [result["metrics"].get(expected.metric) for result in results]
        if None in values:
            yield Check(str(expected), False, "a peer has no finite value for it")
        else:
            worst = min(values) if expected.at_least else max(values)
            ok = worst >= expected.bound if expected.at_least else worst <= expected.bound
            yield Check(str(expected), ok, f"worst {worst:.4g}")
    losses = [loss for sample in trial.samples if (loss := sample.status["metrics"].get("loss")) is not None]
    if losses and not trial.scenario.expectations:
        last = results[0]["metrics"].get("loss")
        yield Check("the loss fell", last is not None and last < losses[0], f"from {losses[0]:.4g} to {last}")
