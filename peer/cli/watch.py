"""`peer status --watch`: follow a swarm through whichever member answers, and draw it."""

import contextlib
import json
import time
from collections.abc import Iterator
from statistics import median

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from peer.address import Address, parse_address
from peer.dashboard.view import Json, Watcher, pause_after
from peer.errors import PeerError, UsageError
from peer.network.client import Client
from peer.network.tls import Credentials
from peer.text import byte_size, log, printable, show_log

TIMEOUT = 3.0  # a TLS handshake and a call, at 300 ms of round trip
EVENTS_SHOWN = 4
WIDTH_A_METRIC, WIDTH_OF_THE_REST = 12, 80
BAD, GOOD = "bold red", "green"
STYLES = {"lost": BAD, "training": GOOD, "joined": GOOD, "returned": GOOD, "joining": "yellow"}


def follow(address: Address, report: Json, credentials: Credentials) -> Iterator[Json | None]:
    """A status at each refresh, from `report` on; None each time that no known member answers."""
    yield report
    time.sleep(pause_after(report))
    failed: set[Address] = set()  # since the last answer
    avoided: set[Address] = set()  # a member behind NAT never answers, so it is asked last
    while True:
        known = dict.fromkeys([address, *_addresses(report)])
        avoided &= known.keys()
        candidates = sorted((place for place in known if place not in failed), key=avoided.__contains__)
        if not candidates:
            yield None
            time.sleep(pause_after(report))
            failed.clear()
            continue
        with contextlib.suppress(PeerError), Client(candidates[0], credentials) as client:
            while (latest := client.status(TIMEOUT))["run"] == report["run"]:
                failed.clear()
                yield (report := latest)
                time.sleep(pause_after(report))
        failed.add(candidates[0])
        avoided.add(candidates[0])


def _addresses(report: Json) -> Iterator[Address]:
    for member in report["members"]:
        with contextlib.suppress(UsageError):
            yield parse_address(member["address"] or "")


def print_lines(reports: Iterator[Json | None]) -> None:
    show_log()
    answering = True
    for report in reports:
        if report is not None:
            print(json.dumps(report), flush=True)
        elif answering:
            log.warning("no member answers; still trying")
        answering = report is not None


def draw(reports: Iterator[Json | None], console: Console) -> None:
    watcher = Watcher()
    view: Json = {}
    with Live(console=console, auto_refresh=False) as live:
        for report in reports:
            view = view if report is None else watcher.observe(report)
            height = console.height if console.is_terminal else None
            frame = picture(view, list(watcher.events), report is not None, console.width, height)
            if console.is_terminal:
                live.update(frame, refresh=True)
            else:
                console.print(frame, Text())


def picture(
    view: Json, events: list[Json], answering: bool, width: int, height: int | None
) -> RenderableType:
    """A short screen keeps the events and the lost first, then the other peers, then the links."""
    top = [Text(f"run '{view['run']}', as {view['name']} sees it", "bold"), Text(_summary(view))]
    if not answering:
        top.append(Text(f"no member has answered since {_clock(view['time'])}; still trying", BAD))
    bottom = [_event(event) for event in events[-EVENTS_SHOWN:]]
    for line in (*top, *bottom):
        line.no_wrap, line.overflow = True, "ellipsis"
    room = len(view["peers"]) + len(view["links"]) + 2 if height is None else height - len(top + bottom) - 4
    peers = sorted(view["peers"], key=lambda peer: peer["state"] != "lost")
    shown = peers if len(peers) <= room else peers[: max(room - 1, 1)]
    middle: list[RenderableType] = [Text(), _peers(view, shown, width)]
    if len(shown) < len(peers):
        middle.append(Text(f"and {len(peers) - len(shown)} more", "dim"))
    elif view["links"] and len(peers) + len(view["links"]) + 2 <= room:
        middle += [Text(), _links(view["links"])]
    return Group(*top, *middle, *([Text(), *bottom] if bottom else []))


def _summary(view: Json) -> str:
    parts = [
        f"{view['live']} live",
        f"step {view['step']}" + (f" of {view['steps']}" if view["steps"] else ""),
        f"traffic {_rate(view['sending'])}",
    ]
    if view["spectral_gap"] is not None:
        parts.append(f"spectral gap {view['spectral_gap']:.2f}")
    return ", ".join(parts)


def _peers(view: Json, peers: list[Json], width: int) -> Table:
    names = sorted({name for peer in peers for name in peer["metrics"]}, key=lambda n: ("loss" not in n, n))
    names = names[: max(1, (width - WIDTH_OF_THE_REST) // WIDTH_A_METRIC + 1)]
    table = _table(["peer", "state"], ["step", *names, "disagree", "out", "in", "trip"])
    for peer in peers:
        trips = [link["round_trip"] for link in view["links"] if peer["name"] in link["ends"]]
        metrics = peer["metrics"]
        cells = [
            "" if peer["step"] is None else str(peer["step"]),
            *(
                "" if n not in metrics else "NaN" if metrics[n] is None else f"{metrics[n]:.4g}"
                for n in names
            ),
            "" if peer["disagreement"] is None else f"{peer['disagreement']:.2g}",
            _rate(peer["sending"]),
            _rate(peer["receiving"]),
            _delay(median([trip for trip in trips if trip] or [0])),
        ]
        state = Text(peer["state"], STYLES.get(peer["state"], ""))
        table.add_row(_name(peer["name"]), state, *map(Text, cells), style=None if peer["live"] else "dim")
    return table


def _links(links: list[Json]) -> Table:
    table = _table(["link", ""], ["both ways", "round trip"])
    for link in links:
        table.add_row(*map(_name, link["ends"]), _rate(link["rate"]), _delay(link["round_trip"]))
    return table


def _table(words: list[str], figures: list[str]) -> Table:
    """Only the first column gives way on a narrow screen."""
    columns = [Column(_name(title), no_wrap=index > 0) for index, title in enumerate(words)]
    columns += [Column(_name(title), justify="right", no_wrap=True, max_width=16) for title in figures]
    return Table(*columns, box=None, pad_edge=False, header_style="dim")


def _name(name: str) -> Text:
    return Text(printable(name), no_wrap=True, overflow="ellipsis")


def _event(event: Json) -> Text:
    kind = (f"{event['kind']:<9}", STYLES.get(event["kind"], ""))
    return Text.assemble(
        (_clock(event["time"]), "dim"), "  ", kind, event["name"], f", at step {event['step']}"
    )


def _clock(seconds: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(seconds))


def _rate(rate: float | None) -> str:
    return "" if rate is None else f"{byte_size(rate)}/s"


def _delay(seconds: float | None) -> str:
    return f"{1000 * seconds:.{0 if seconds >= 0.01 else 1}f} ms" if seconds else ""
