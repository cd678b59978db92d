import contextlib
import json
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import background, command, eventually, last_json

from peer import UsageError
from peer.lab.relay import Relay
from peer.lab.scenario import MIXED, parse_scenario, random_faults

ROOT = Path(__file__).parents[1]


def test_the_mixed_scenario_passes():
    report = last_json(command("chaos", "--json"))
    assert report["ok"] and min(result["metrics"]["accuracy"] for result in report["peers"]) >= 0.95
    assert sum(event["is_fault"] for event in report["timeline"]) == 13
    assert Path("peer-chaos.png").read_bytes().startswith(b"\x89PNG")


def test_a_users_task_survives_nat_one_way_loss_and_the_death_of_all():
    Path("scenario").write_text(
        f"task {ROOT / 'examples/task.py'}:spiral\npeers 3\nsteps 1500\nstep-time 8ms\n"
        "at 0s nat 2\nat 0s bandwidth 20Mbit/s\n"
        "at 1s drop 0 -> 1 for 2s\nat 4s explode 1\nat 5s kill all for 1s\n"
    )
    report = last_json(command("chaos", "scenario", "--json"))
    assert report["ok"] and len(report["peers"]) == 3
    assert all(event["step"] > 100 for event in report["timeline"] if "training again" in event["text"])


def test_the_verdict_can_fail():
    Path("scenario").write_text(
        "steps 900\nexpect accuracy >= 0.95\nat 1% partition 0,1 | 2,3\nat 1h kill 0\n"
    )
    finished = command("chaos", "scenario", "--json")
    failed = [check["claim"] for check in json.loads(finished.stdout)["checks"] if not check["ok"]]
    assert finished.returncode == 1
    assert failed == ["every fault happened", "they ended with one model", "accuracy >= 0.95"]
    assert len(list(Path("peer-chaos-logs").iterdir())) == 4


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_lab(tmp_path, monkeypatch, number):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    Path("scenario").write_text("steps 100000\nat 0s freeze 1\n")
    with subprocess.Popen([sys.executable, "-m", "peer", "chaos", "scenario"], stderr=subprocess.PIPE) as lab:
        assert any(b"freeze 1" in line for line in lab.stderr)
        children = psutil.Process(lab.pid).children(recursive=True)
        lab.send_signal(number)

    def alive(child):
        with contextlib.suppress(psutil.NoSuchProcess):
            return child.status() != psutil.STATUS_ZOMBIE

    assert len(children) >= 4
    eventually(lambda: not any(map(alive, children)))


def test_the_relay_delays_caps_and_holds():
    with socket.create_server(("127.0.0.1", 0)) as server, contextlib.ExitStack() as stack:
        relay = stack.enter_context(contextlib.closing(Relay([1, port := server.getsockname()[1]])))
        near = stack.enter_context(
            socket.create_connection(("127.0.0.1", int(relay.proxies[0].split(":")[2])))
        )
        near.sendall(b"CONNECT 127.0.0.1:%d HTTP/1.0\r\n\r\n" % port)
        far = stack.enter_context(server.accept()[0])
        assert b"200" in near.recv(100)

        def send(fault, size):
            relay.faults = tuple(parse_scenario(f"at 0s {fault}").faults)
            started = time.monotonic()
            near.sendall(bytes(size))
            return background(lambda: far.recv(size, socket.MSG_WAITALL) and time.monotonic() - started)

        assert send("delay 200ms", 1).result(20) >= 0.2
        assert send("bandwidth 100kB/s", 150_000).result(20) >= 0.8
        held = send("drop 0 -> 1", 1)
        far.sendall(b"back")
        assert near.recv(4) == b"back"
        time.sleep(0.3)
        assert not held.done()
        relay.faults = ()
        assert held.result(20) >= 0.3


def summary(scenario):
    return scenario.peers, [(f.at, f.kind, f.groups, f.amount, f.fresh, f.lasts) for f in scenario.faults]


def test_a_scenario_as_people_type_it_reads_like_a_clean_one():
    clean = "peers 5\nat 5s kill 0,4 for 10%\nat 20% slow 1 2x\nat 1m partition 0 | 1,2"
    typed = "AT 5 s\tKill 0, 4  for 10 %  # why\r\n\r\n"
    typed += "  at\xa020% slow 1 2X\r\nat 1m partition 0|1, 2,\r\nPeers: 5 "
    assert summary(parse_scenario(typed)) == summary(parse_scenario(clean))


@pytest.mark.parametrize(
    "line",
    ["at 5s kill 4", "at 5s burn 0", "at 120% kill 0", "at 1s nan 0 for 2s", "peers 1", "flags --listen :1"],
)
def test_a_bad_line_is_named(line):
    with pytest.raises(UsageError, match="file, line 2: "):
        parse_scenario(f"# first\n{line}", "file")


@given(
    st.lists(
        st.sampled_from([*MIXED.split(), "\n", "\nat", "->", "all", "from", "flags", "'"])
        | st.text(max_size=3)
    )
)
def test_any_text_is_a_scenario_or_a_usage_error(words):
    with contextlib.suppress(UsageError):
        assert all(fault.at.value >= 0 for fault in parse_scenario("at " + " ".join(words)).faults)


@pytest.mark.parametrize("peers", [2, 9])
def test_random_schedules_follow_their_seed_and_end_in_time(peers):
    assert random_faults(1, peers) == random_faults(1, peers) != random_faults(2, peers)
    for seed in range(100):
        faults = parse_scenario(random_faults(seed, peers), peers=peers).faults
        assert max(fault.at.value + (fault.lasts.value if fault.lasts else 0) for fault in faults) <= 0.76
