"""Watching a swarm: the page in headless Chromium, /metrics, `peer status --watch` and the log."""

import contextlib
import http.client
import io
import itertools
import json
import math
import os
import pty
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import datetime

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from support import PATIENCE, addresses, background, eventually, mlp, regress

import peer
from peer.address import parse_address
from peer.cli.watch import picture
from peer.dashboard import history, listener, serve
from peer.dashboard.view import MOST_EVENTS, MOST_PEERS, Watcher
from peer.errors import UsageError

NASTY = "\"'\\[/b]<img src=x>\x1b[2J\n\u202e"
SHOWN = "\"'\\[/b]<img src=x>\\x1b[2J\\n\\u202e"


def get(address, path="/", method="GET", **headers):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request(method, path, headers=headers)
        reply = connection.getresponse()
        reply.text = reply.read().decode()
        return reply


def scrape(address, path="/metrics"):
    """From a metric's name to its samples."""
    text, found = get(address, path).text, {}
    assert all(line.isprintable() for line in text.split("\n"))
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            found.setdefault(sample.name, []).append(sample)
    return found


def member(name, uptime=1.0, sent=0, links=(), **more):
    """A row of a status, for swarms too large or too long-lived to run here."""
    link = {"bytes_sent": sent, "bytes_received": 2 * sent, "round_trip": 0.15}
    return {
        **{"name": name, "id": name, "address": None, "role": "training", "uptime": uptime},
        **{"step": 7, "own_steps": 7, "exchanges": 0, "bytes_sent": sent, "bytes_received": 0},
        **{"disagreement": 0.01, "metrics": {"loss": 0.5}, "links": list(links)},
        **{"link_figures": dict.fromkeys(links, link), **more},
    }


def status_of(*members, **more):
    own = {"run": "test", "name": members[0]["name"], "step": 7, "steps": None, "spectral_gap": 0.5}
    return {**own, "graph_changes": 0, "left": [], "members": list(members), **more}


def ring(count, uptime=1.0):
    names = [f"gpu-node-{index}" for index in range(count)]
    return [
        member(name, uptime, int(1e6 * uptime), [names[(index + hop) % count] for hop in (-7, -1, 1, 7)])
        for index, name in enumerate(names)
    ]


def stay(pipe, **settings):
    with peer.Node(run="test", **settings) as node:
        pipe.send(node.status())
        pipe.recv()


@pytest.fixture
def address():
    with serve("127.0.0.1", 0, lambda: status_of(member("a"))) as port:
        yield f"127.0.0.1:{port}"


@pytest.fixture
def nasty_swarm(local):
    """A trainer whose run, name and metric are all hostile."""
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with peer.join(model, optimizer, run=NASTY, name=NASTY, http=0, steps=50) as swarm:
        regress(model, optimizer)
        swarm.log(**{NASTY: 0.25, "__proto__": 2, "step": 3, "broken": math.nan})
        swarm.status()
        yield swarm


# ---- Rates, events and history


def test_rates_go_by_the_senders_clock_and_survive_a_new_link():
    watcher = Watcher()

    def observe(uptime, sent, on_link):
        figures = {"b": {"bytes_sent": on_link, "bytes_received": 2 * on_link, "round_trip": 0.15}}
        own = member("a", uptime, sent, ["b"], link_figures=figures)
        view = watcher.observe(status_of(own, member("b", None)))
        return view["peers"][0]["sending"], view["links"][0]["rate"]

    assert observe(10, 1000, 1000) == observe(10, 1000, 1000) == (None, None)
    assert observe(14, 1400, 1400) == (100, 300)
    assert observe(12, 1200, 1200) == (100, 300)  # an older report, through another member
    assert observe(15, 1500, 50) == (100, None)
    assert observe(16, 1600, 60) == (100, 30)


def test_events_tell_a_death_from_a_goodbye_and_see_a_quick_restart():
    watcher, own = Watcher(), member("a")
    watcher.observe(status_of(own, member("b"), member("c"), member("d", role="done"), member("e")))
    view = watcher.observe(status_of(own, member("e", id="again"), member("f"), left=["c"]))
    assert [f"{event['name']} {event['kind']}" for event in watcher.events] == [
        *("b lost", "c left", "d finished", "e lost", "e returned", "f joined")
    ]
    states = [row["state"] for row in view["peers"]]
    assert states == ["training", "lost", "left", "finished", "training", "training"]


def test_history_is_bounded_and_spans_the_whole_run():
    kept = history.History()
    for second in range(3000):
        kept.add(status_of(member("a", second + 1, step=second), member(f"visitor-{second}")))
    state = json.loads(kept.since(0, 0))
    steps = [sample["step"][0] for sample in state["samples"]]
    assert (
        len(steps) <= history.RECENT_SAMPLES + history.OLDER_SAMPLES and len(state["events"]) == MOST_EVENTS
    )
    assert steps[0] == 0 and steps[-history.RECENT_SAMPLES :] == list(range(2700, 3000))
    assert max(after - before for before, after in itertools.pairwise(steps)) <= 16
    assert len(state["view"]["peers"]) < MOST_PEERS
    news = json.loads(kept.since(state["samples"][-2]["time"], 0))
    assert len(news["samples"]) == 1 and [event["kind"] for event in news["events"]] == ["lost", "joined"]


def test_a_huge_swarm_is_counted_whole_and_drawn_in_part():
    view = Watcher().observe(status_of(*ring(1000), name="gpu-node-999"))
    names = {row["name"] for row in view["peers"]}
    assert view["live"] == 1000 and len(names) == MOST_PEERS and "gpu-node-999" in names
    assert view["links"] and all(set(link["ends"]) <= names for link in view["links"])


# ---- The server


def test_it_is_read_only_and_serves_only_its_own_files(address, capfd, caplog):
    page = get(address)
    assert page.status == 200 and "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert get(address, method="HEAD").headers["Content-Length"] == page.headers["Content-Length"]
    assert {get(address, method=method).status for method in ("POST", "PUT", "DELETE")} == {501}
    for path in ("/../server.py", "/%2e%2e/server.py", "/uplot", "/<script>"):
        assert get(address, path).status == 404
    for since in ("x", "nan", "-inf", ""):
        assert "view" in json.loads(get(address, f"/state?since={since}").text)
    assert capfd.readouterr() == ("", "") and not caplog.records


def test_a_web_sites_own_name_is_refused(address):
    for host in ("localhost:8080", "LOCALHOST", "peer.localhost", "trainer", "127.0.0.1:1", "[::1]:8080"):
        assert get(address, "/state", Host=host).status == 200
    for host in ("rebound.test", "localhost.rebound.test:8080", "127.0.0.1.rebound.test", "[", ""):
        assert {get(address, path, Host=host).status for path in ("/", "/state", "/metrics")} == {403}


def test_idle_slow_and_huge_requests_are_bounded(address, monkeypatch):
    place = ("127.0.0.1", parse_address(address).port)

    def is_hung_up(connection):
        with contextlib.suppress(ConnectionError):
            return connection.recv(1) == b""
        return True

    def answers():
        with contextlib.suppress(ConnectionError):
            return get(address).status == 200

    monkeypatch.setattr(listener, "REQUEST_SECONDS", 2 * PATIENCE)
    with socket.create_connection(place, PATIENCE) as huge:
        with contextlib.suppress(ConnectionError):
            huge.sendall(b"GET / HTTP/1.1\r\nCookie: " + b"x" * listener.REQUEST_BYTES + b"\r\n\r\n")
        assert is_hung_up(huge)
    with contextlib.ExitStack() as stack:
        before = threading.active_count()
        for _ in range(listener.MOST_CONNECTIONS + 8):
            last = stack.enter_context(socket.create_connection(place, PATIENCE))
        assert is_hung_up(last) and threading.active_count() <= before + listener.MOST_CONNECTIONS
    eventually(answers)
    monkeypatch.setattr(listener, "REQUEST_SECONDS", 0.3)
    with socket.create_connection(place, PATIENCE) as slow, pytest.raises(ConnectionError):
        for _ in range(1000):  # each byte comes in time, but the request never ends
            slow.sendall(b"x")
            time.sleep(0.05)


def test_a_taken_port_is_a_usage_error_and_a_closed_one_is_free(local):
    (place,) = addresses(1)
    for _ in range(2):
        with peer.Node(run="test", http=place):
            assert get(place).status == 200
            with pytest.raises(UsageError, match=r"http: cannot listen on port \d+ of 127\.0\.0\.1"):
                peer.Node(run="test", http=place)
    with pytest.raises(ConnectionRefusedError):
        get(place)


def fork_and_stay(pipe, place):
    with peer.Node(run="test", http=place):
        if (child := os.fork()) == 0:
            pipe.send(os.getpid())
            time.sleep(PATIENCE)
            os._exit(0)
        os.waitpid(child, 0)


def test_a_forked_child_does_not_keep_the_port(spawn):
    (place,) = addresses(1)
    parent = spawn(fork_and_stay, place)
    child = parent.receive()
    try:
        assert get(place).status == 200
        parent.kill()
        with peer.Node(run="test", http=place):
            assert get(place).status == 200
    finally:
        os.kill(child, signal.SIGKILL)


# ---- /metrics


def test_metrics_count_real_traffic_on_each_link(nodes):
    first, second = nodes(2, http=0)
    place, theirs = first.status()["http"], background(second.average, torch.ones(250_000))
    first.average(torch.zeros(250_000))
    theirs.result(PATIENCE)
    own = eventually(lambda: (found := scrape(place)).get("peer_link_round_trip_seconds") and found)
    assert own["peer_members"][0].value == 2
    assert {sample.labels["peer"] for samples in own.values() for sample in samples} == {"n0"}
    (link,) = own["peer_link_received_bytes_total"]
    assert link.labels == {"run": "test", "peer": "n0", "remote": "n1"}
    assert 1e6 <= link.value <= own["peer_received_bytes_total"][0].value < 2e6

    def far_end():
        sent = scrape(place, "/metrics/swarm")["peer_link_sent_bytes_total"]
        return any(sample.labels["peer"] == "n1" and sample.value >= 1e6 for sample in sent)

    eventually(far_end)


def test_names_stay_text_in_metrics(nasty_swarm):
    found = scrape(nasty_swarm.status()["http"])
    assert found["peer_step"][0].labels == {"run": SHOWN, "peer": SHOWN}
    assert found["peer_own_steps_total"][0].value == 1
    logged = {sample.labels["name"]: sample.value for sample in found["peer_metric"]}
    assert math.isnan(logged.pop("broken")) and logged == {SHOWN: 0.25, "__proto__": 2, "step": 3}


# ---- The page


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        page, complaints, asked = browser.new_page(viewport={"width": 1280, "height": 800}), [], []
        page.set_default_timeout(1000 * PATIENCE)
        page.on("pageerror", lambda error: complaints.append(error.stack))
        page.on("console", lambda line: "net::ERR" in line.text or complaints.append(line.text))
        page.on("request", lambda request: asked.append(request.url))
        yield page
        browser.close()
    assert not complaints  # a breach of the Content-Security-Policy is one
    assert all(url.startswith(("http://127.0.0.1:", "http://localhost:")) for url in asked)


def timeline(page):
    lines = page.evaluate("[...document.querySelectorAll('#events li')].map((li) => li.innerText)")
    return [" ".join(line.split("\n")[1:3]) for line in lines]


def test_the_page_follows_a_death_a_return_and_its_own_peers_restart(page, spawn):
    (place,) = addresses(1)
    with peer.Node(run="test", name="a", http=place) as node:
        victim = spawn(stay, name="b", peers=[node.address])
        page.goto(f"http://localhost:{parse_address(place).port}")
        page.locator("#graph .figures", has_text="B/s").filter(has_text="ms").wait_for()
        victim.kill()
        page.locator('#graph .node.lost[data-peer="b"]').wait_for()
        assert page.locator("#peers tbody .state").all_text_contents() == ["lost", "training"]
        assert page.locator("#graph .link").count() == 0
        with peer.Node(run="test", name="b", peers=[node.address]):
            page.locator("#events .returned").wait_for()
        page.locator("#events .left").wait_for()
        page.reload()  # as if opened only now
        page.locator("#events .left").wait_for()
        assert timeline(page)[:3] == ["left b", "returned b", "lost b"]
    page.get_by_role("alert").get_by_text("a stopped answering").wait_for()
    with peer.Node(run="another", name="a", http=place):
        page.get_by_role("heading", name="another").wait_for()
        assert timeline(page) == ["present a"] and page.locator("#offline").is_hidden()


def test_names_stay_text_on_the_page(page, nasty_swarm):
    page.goto(f"http://{nasty_swarm.status()['http']}")
    page.locator("#peers td", has_text="NaN").wait_for()
    assert page.title().startswith(SHOWN) and page.text_content("h1") == SHOWN
    assert page.text_content("#graph .node title") == f"{SHOWN}: training"
    assert page.text_content("#events .names") == SHOWN
    heads = page.evaluate("[...document.querySelectorAll('thead th')].map((th) => th.title)")
    row = dict(zip(heads, page.locator("#peers tbody tr > *").all_text_contents(), strict=True))
    assert (row[SHOWN], row["__proto__"], row["step"], row["Step"]) == ("0.250", "2", "3", "1")
    page.locator("#charts select").first.select_option(f"metric:{SHOWN}")
    page.locator("#charts .u-over").first.hover(position={"x": 250, "y": 50})
    page.locator(".tip", has_text="0.25").wait_for()
    assert page.locator("img").count() == 1  # the logo


def test_32_peers_are_readable(page):
    seconds = itertools.count(1)
    boxes = """(selector) => [...document.querySelectorAll(selector)].map((node) => {
        const { left, top, right, bottom } = node.getBoundingClientRect();
        return [left, top, right, bottom];
    })"""
    with serve("127.0.0.1", 0, lambda: status_of(*ring(32, next(seconds)))) as port:
        page.goto(f"http://127.0.0.1:{port}")
        page.locator("#peers td", has_text="1.00 MB/s").first.wait_for()
        names = [f"gpu-node-{index}" for index in range(32)]
        assert page.locator("#graph .node text").all_text_contents() == names
        assert page.locator("#peers tbody th").all_text_contents() == names
        assert page.locator("#graph .link").count() == 64
        ((left, top, right, bottom),) = page.evaluate(boxes, "#graph")
        for box in page.evaluate(boxes, "#graph .node text"):
            assert left <= box[0] and top <= box[1] and box[2] <= right and box[3] <= bottom
        dots = page.evaluate(boxes, "#graph .dot")
        assert min(math.dist(a[:2], b[:2]) for a, b in itertools.combinations(dots, 2)) > 20
        page.mouse.move(dots[5][0] + 5, dots[5][1] + 5)
        page.locator('tr.focus[data-peer="gpu-node-5"]').wait_for()
        listed = set(page.locator("#graph .list g").all_text_contents())
        assert listed == {f"gpu-node-{index}3.00 MB/s150 ms" for index in (4, 6, 12, 30)}
        for width in (1280, 380):
            page.set_viewport_size({"width": width, "height": 800})
            page.wait_for_timeout(50)
            eventually(lambda: page.evaluate("document.documentElement.scrollWidth <= innerWidth"))


def test_a_diverging_run_does_not_break_the_charts(page):
    rises = {"huge": 1e100, "negative": -1e100, "tiny": 1e-100, "flat": 1 + 1e-15}
    seconds = itertools.count(1)

    def status():
        second = next(seconds)
        metrics = {name: factor ** min(second, 3) for name, factor in rises.items()}
        return status_of(member("a", second, metrics=metrics | {"loss": None, "zero": 0}))

    with serve("127.0.0.1", 0, status) as port:
        page.goto(f"http://127.0.0.1:{port}")
        page.locator("#peers td", has_text="-1.00e+300").wait_for()
        for name in (*rises, "loss", "zero"):
            page.locator("#charts select").first.select_option(f"metric:{name}")
            assert page.locator("#charts canvas").count() == 4


# ---- The terminal and the log


@contextlib.contextmanager
def watching(*arguments, **options):
    line = [sys.executable, "-m", "peer", "status", "--watch", *arguments]
    with subprocess.Popen(line, stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def test_watch_moves_to_another_member_and_waits_when_there_is_none(spawn):
    (place,) = addresses(1)
    first = spawn(stay, name="a", listen=place)
    first.receive()
    with watching(place, "--json", stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as watch:

        def wait_for(name, count):
            reports = (json.loads(line) for line in watch.stdout)
            assert any(report["name"] == name and len(report["members"]) == count for report in reports)

        with peer.Node(run="test", name="b", peers=[place]):
            wait_for("a", 2)
            first.kill()
            wait_for("b", 1)
        assert "no member answers" in watch.stderr.readline()
        with peer.Node(run="test", name="c", listen=place):
            wait_for("c", 1)


def test_names_stay_text_in_a_terminal(nasty_swarm):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "200", "LINES": "40"}
    with watching(nasty_swarm.address, stdout=theirs, env=environment), os.fdopen(ours, "rb", 0) as terminal:
        os.close(theirs)
        drawn = b""
        while b"0.25" not in drawn:
            drawn += terminal.read(65536)
    assert drawn.count(SHOWN.encode()) >= 3 and b"\x1b[1m" in drawn
    assert b"\x1b[2J" not in drawn and "\u202e".encode() not in drawn


@pytest.mark.parametrize("height", [24, 50])
def test_a_small_terminal_still_shows_who_died(height):
    watcher = Watcher()
    watcher.observe(status_of(*ring(32, 1)))
    view = watcher.observe(status_of(*(row for row in ring(32, 2) if row["name"] != "gpu-node-9")))
    console = Console(file=io.StringIO(), width=80)
    console.print(picture(view, list(watcher.events), True, 80, height))
    lines = console.file.getvalue().splitlines()
    assert len(lines) <= height and "31 live" in lines[1] and lines[4].split()[:2] == ["gpu-node-9", "lost"]
    assert sum("1.0 MB/s" in line for line in lines[4:]) == (31 if height == 50 else 15)
    assert "lost     gpu-node-9" in lines[-1]


def log_a_meeting(pipe, style):
    os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT), 2)
    with peer.Node(run="test", name="a", http=0, log_format=style) as node:
        with peer.Node(run="test", name=NASTY, peers=[node.address]):
            node.wait_for(2, timeout=PATIENCE)
            get(node.status()["http"], "/metrics")
        eventually(lambda: node.members == ["a"])
    peer.text.log.error("it broke", exc_info=ValueError("\x1b[2J"))
    pipe.send("done")


@pytest.mark.parametrize("style", ["text", "json"])
def test_the_log_is_a_few_lines_of_plain_text(spawn, tmp_path, style):
    spawn(log_a_meeting, style).receive()
    lines = (tmp_path / "stderr").read_text().split("\n")[:-1]
    if style == "json":
        records = [json.loads(line) for line in lines]
        assert [record["level"] for record in records] == ["info", "info", "error"]
        assert all(datetime.fromisoformat(record["time"]).tzinfo for record in records)
        lines = [*(f"peer: {record['message']}" for record in records), records[-1]["exception"]]
    assert lines[0].startswith("peer: dashboard on http://127.0.0.1:")
    assert lines[1:] == [f"peer: {SHOWN} left (1 live)", "peer: it broke", "ValueError: \\x1b[2J"]
