"""Scenarios: a swarm, a schedule of faults and what to expect, as a short text."""

import random
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from peer.errors import UsageError
from peer.units import parse_bandwidth, parse_duration

MOST_PEERS = 64
MOST_FAULTS = 10_000
# The lab decides these for each peer.
LAB_FLAGS = {
    "listen",
    "advertise",
    "peers",
    "peers-file",
    "mdns",
    "no-mdns",
    "name",
    "run",
    "state-dir",
    "shard",
}
UNDO = {"kill": "restart", "freeze": "thaw", "slow": "recover"}
LINK_FAULTS = ("partition", "drop", "delay", "bandwidth", "nat")

MIXED = """\
at 5% kill 0 for 8%
at 17% freeze 1 for 6s
at 20% nan 2
at 40% partition 0,1 | 2,3 for 18%
at 60% slow 3 5x for 10%
at 62% delay 50ms for 8%
at 72% kill 2
at 75% restart 2 fresh
"""


@dataclass(frozen=True)
class Moment:
    """Seconds since the first step, or a share of the run's steps."""

    value: float
    is_share: bool

    def __str__(self) -> str:
        return f"{100 * self.value:g}%" if self.is_share else f"{self.value:g}s"


@dataclass(frozen=True, eq=False)
class Fault:
    at: Moment
    kind: str
    text: str
    groups: tuple[frozenset[int], ...] = ()
    amount: float = 0.0
    fresh: bool = False
    lasts: Moment | None = None
    undoes: "Fault | None" = None

    def ending(self, seconds: float, share: float) -> "Fault | None":
        """The fault that undoes this one, if it began at that point and does not last."""
        if self.lasts is None:
            return None
        at = Moment((share if self.lasts.is_share else seconds) + self.lasts.value, self.lasts.is_share)
        kind = UNDO.get(self.kind, "heal")
        text = f"{kind} {_written(self.groups[0])}" if self.kind in UNDO else f"end of {self.text}"
        return replace(self, at=at, kind=kind, text=text, lasts=None, undoes=self)


@dataclass(frozen=True)
class Expectation:
    metric: str
    at_least: bool
    bound: float

    def __str__(self) -> str:
        return f"{self.metric} {'>=' if self.at_least else '<='} {self.bound:g}"


@dataclass
class Scenario:
    task: str = "digits"
    peers: int = 4
    steps: int = 2500
    step_time: float = 0.012
    flags: list[str] = field(default_factory=list)
    expectations: list[Expectation] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)

    @property
    def shapes_links(self) -> bool:
        return any(fault.kind in LINK_FAULTS for fault in self.faults)


def parse_scenario(text: str, source: str = "scenario", **overrides: object) -> Scenario:
    """`overrides` replace the file's task, peers, steps or step_time."""
    scenario = Scenario()
    lines = [(number, line) for number, raw in enumerate(text.splitlines(), 1) if (line := _content(raw))]
    if not lines:
        raise UsageError(f"{source} is empty")
    if len(lines) > MOST_FAULTS:
        raise UsageError(f"{source} is over the limit of {MOST_FAULTS} lines")
    # Faults come second, because they are checked against the number of peers.
    for faults in (False, True):
        for number, line in lines:
            keyword, _, rest = line.partition(" ")
            try:
                if (keyword.lower() == "at") == faults:
                    _read_line(scenario, keyword.lower().removesuffix(":"), rest)
            except (UsageError, ValueError) as error:
                raise UsageError(f"{source}, line {number}: {error}") from None
        for name, value in overrides.items():
            if value is not None:
                setattr(scenario, name, value)
    return scenario


def random_faults(seed: int, peers: int) -> str:
    """Faults one after another, all over by three quarters of the run."""
    chance = random.Random(seed)

    def lines() -> Iterator[str]:
        at = 5
        while at < 65:
            one, other = chance.sample(range(peers), 2)
            order, cut = chance.sample(range(peers), peers), chance.randrange(1, peers)
            lasts = chance.randint(3, min(20, 75 - at))
            fault = chance.choice(
                [
                    f"kill {one} for {lasts}%",
                    f"kill {one}\nat {at + lasts}% restart {one} fresh",
                    f"freeze {one} for {lasts}%",
                    f"slow {one} {chance.randint(2, 10)}x for {lasts}%",
                    f"{chance.choice(['nan', 'explode'])} {one}",
                    f"partition {_written(order[:cut])} | {_written(order[cut:])} for {lasts}%",
                    f"drop {one} -> {other} for {lasts}%",
                    f"delay {chance.choice([10, 50, 150])}ms for {lasts}%",
                    f"bandwidth {chance.choice([1, 5, 20])}Mbit/s for {lasts}%",
                ]
            )
            yield f"at {at}% {fault}\n"
            at += lasts + chance.randint(1, 4)

    return "".join(lines())


def _content(line: str) -> str:
    return " ".join(re.split(r"(?:^|\s)#", line)[0].split())


def _written(group: frozenset[int] | list[int]) -> str:
    return ",".join(map(str, sorted(group)))


def _read_line(scenario: Scenario, keyword: str, rest: str) -> None:
    if keyword == "task" and rest:
        scenario.task = rest
    elif keyword == "peers":
        scenario.peers = _whole(rest, 2, MOST_PEERS)
    elif keyword == "steps":
        scenario.steps = _whole(rest, 1, 10**12)
    elif keyword in ("step-time", "step_time"):
        scenario.step_time = parse_duration(rest)
    elif keyword == "flags":
        words = shlex.split(rest)
        if taken := LAB_FLAGS & {word[2:].partition("=")[0] for word in words if word.startswith("--")}:
            raise UsageError(f"--{min(taken)} is set for each peer by the lab")
        scenario.flags += words
    elif keyword == "expect":
        if not (match := re.fullmatch(r"(\S+?)\s*([<>])=\s*([-+]?[\d.]+(?:e[-+]?\d+)?)", rest)):
            raise UsageError("should be like `expect accuracy >= 0.95` or `expect loss <= 0.2`")
        scenario.expectations.append(Expectation(match[1], match[2] == ">", float(match[3])))
    elif keyword == "at":
        scenario.faults.append(_read_fault(rest, scenario.peers))
    else:
        raise UsageError(
            f"a line starts with task, peers, steps, step-time, flags, expect or at, not {keyword!r}"
        )


def _read_fault(line: str, peers: int) -> Fault:
    if not (match := re.fullmatch(r"(\S+(?: ?(?:%|m?s|m|h))?) (([a-z]+) ?(.*?))(?: for (.+))?", line, re.I)):
        raise UsageError("should be like `at 5s kill 0` or `at 20% freeze 1 for 6s`")
    at, text, kind, rest = _moment(match[1]), match[2], match[3].lower(), match[4]
    fault = Fault(at, kind, text, lasts=_moment(match[5]) if match[5] else None)
    if fault.lasts and kind not in (*UNDO, *LINK_FAULTS):
        raise UsageError(f"{kind} does not last, so it takes no `for`")

    def group(words: str) -> frozenset[int]:
        if words.strip().lower() == "all":
            return frozenset(range(peers))
        if not (numbers := words.replace(",", " ").split()):
            raise UsageError(f"{kind} needs the peers' numbers, such as 0,1 or all")
        return frozenset(_whole(number, 0, peers - 1) for number in numbers)

    if kind in ("kill", "freeze", "thaw", "recover", "nan", "explode", "nat", "restart"):
        fresh = kind == "restart" and rest.lower().endswith("fresh")
        return replace(fault, groups=(group(rest[:-5] if fresh else rest),), fresh=fresh)
    if kind == "slow":
        if not (match := re.fullmatch(r"(.+) ([\d.]+)x", rest, re.I)) or not 1 <= float(match[2]) <= 1000:
            raise UsageError("should be like `slow 2 10x`, with a factor from 1 to 1000")
        return replace(fault, groups=(group(match[1]),), amount=float(match[2]))
    if kind in ("partition", "drop"):
        groups = tuple(map(group, rest.split("|" if kind == "partition" else "->")))
        overlap = sum(map(len, groups)) > len(frozenset().union(*groups))
        if len(groups) < 2 or (overlap if kind == "partition" else len(groups) > 2):
            raise UsageError("should be like `partition 0,1 | 2,3` or `drop 0 -> 1`")
        return replace(fault, groups=groups)
    if kind in ("delay", "bandwidth"):
        amount, _, senders = rest.partition(" from ")
        value = parse_duration(amount) if kind == "delay" else parse_bandwidth(amount)
        return replace(fault, groups=(group(senders or "all"),), amount=value)
    if kind == "heal" and not rest:
        return fault
    known = "kill, restart, freeze, thaw, slow, recover, nan, explode, heal, " + ", ".join(LINK_FAULTS)
    raise UsageError(f"unknown fault {text!r}; there are {known}")


def _moment(text: str) -> Moment:
    if not text.endswith("%"):
        return Moment(parse_duration(text), is_share=False)
    if not re.fullmatch(r"\d+(\.\d+)? ?%", text) or float(text[:-1]) >= 100:
        raise UsageError(f"a share of the run is from 0% to below 100%, not {text!r}")
    return Moment(float(text[:-1]) / 100, is_share=True)


def _whole(text: str, least: int, most: int) -> int:
    if not re.fullmatch(r"[0-9]{1,15}", text) or not least <= int(text) <= most:
        raise UsageError(f"should be a whole number from {least} to {most}, not {text!r}")
    return int(text)
