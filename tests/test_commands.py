import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import addresses, command, last_json, mlp, together

import peer
from peer.tasks import Shard
from peer.tasks.digits import load

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_demo_ignores_the_users_settings_and_leaves_nothing(tmp_path):
    Path("peer.toml").write_text("steps = 1\npeers_file = 'missing'")
    (scratch := tmp_path / "scratch").mkdir()
    finished = command("demo", "--json", env={**os.environ, "PEER_RUN": "mine", "TMPDIR": str(scratch)})
    report = last_json(finished)
    assert report["ok"] and len(report["peers"]) == 4
    assert len({result["digest"] for result in report["peers"]}) == 1
    assert min(result["metrics"]["accuracy"] for result in report["peers"]) >= 0.95
    assert report["baselines"]["alone"]["accuracy"] < 0.4 < 0.95 < report["baselines"]["central"]["accuracy"]
    assert "kill 0" in finished.stderr and "peer-0 is training again" in finished.stderr
    assert not (tmp_path / "home").exists() and not list(scratch.glob("peer-*"))


def test_four_daemons_meet_by_a_peer_file_and_a_restart_finds_the_run_finished(tmp_path):
    places = addresses(4)
    Path("peers.txt").write_bytes(("\ufeff" + "\r\n".join(places)).encode())

    def run(index):
        flags = [
            "--shard",
            f"{index}/4",
            "--seed",
            index,
            "--listen",
            places[index],
            "--history",
            f"{index}.csv",
        ]
        return command("run", "digits", *flags, "--peers-file", "peers.txt", "--no-mdns", "--json")

    results = [last_json(finished) for finished in together(run, range(4))]
    assert {(result["digest"], result["step"], len(result["participants"])) for result in results} == {
        (results[0]["digest"], 2000, 4)
    }
    assert min(result["metrics_before_average"]["accuracy"] for result in results) >= 0.95
    with Path("0.csv").open() as file:
        losses = [float(row["loss"]) for row in csv.DictReader(file)]
    assert losses[-1] < losses[0] / 5
    again = run(2)
    assert "already finished" in again.stderr
    assert (last_json(again)["digest"], last_json(again)["name"]) == (
        results[2]["digest"],
        results[2]["name"],
    )


def test_the_example_task_runs(local):
    result = last_json(
        command("run", f"{EXAMPLES / 'task.py'}:spiral", "--steps", 600, "--seed", 0, "--json")
    )
    assert result["metrics"]["accuracy"] > 0.9


def test_shards_split_the_classes_and_a_fifth_is_held_out():
    assert sorted(label for index in range(4) for label in Shard(index, 4).classes(10)) == list(range(10))
    assert [len(labels) for _, labels in load()] == [1437, 360]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "digits", "--codec", "int3"], "codec"),
        (["run", "digits", "--max-bandwidth", "fast"], "max_bandwidth"),
        (["run", "digits", "--shard", "4/4"], "--shard"),
        (["run", "digits", "--step-time", "soon"], "--step-time"),
        (["run", "digits", "--peers-file", "peers.txt"], "peers.txt, line 2"),
        (["run", "digits", "--secret", "x"], "--secret"),
        (["run", "digits", "--device", "abacus"], "--device"),
        (["run", "nothing"], "unknown task"),
        (["status", "host:port"], "host:port"),
        (["chaos", "peers.txt"], "peers.txt, line 1"),
        (["demo", "--peers", "1"], "--peers"),
    ],
)
def test_bad_input_gives_status_2_and_one_line(local, arguments, cause):
    Path("peers.txt").write_text("127.0.0.1:1\n127.0.0.1:99999\n")
    finished = command(*arguments)
    assert finished.returncode == 2 and cause in finished.stderr and finished.stderr.count("\n") == 1


def test_a_refused_daemon_fails_and_says_why(nodes):
    finished = command("run", "digits", "--peers", nodes(1)[0].address)
    assert (
        finished.returncode == 1
        and "different runs" in finished.stderr
        and "Traceback" not in finished.stderr
    )


def test_status_shows_the_swarm_and_keeps_names_as_text(nodes):
    assert command("status").returncode == 1
    (first,), name = nodes(1), "[red]\x1b[2J"
    with peer.Node(run="test", name=name, peers=[first.address]):
        first.wait_for(2, timeout=20)
        report = last_json(command("status", first.address, "--json"))
        assert report.keys() == first.status().keys()
        assert [member["name"] for member in report["members"]] == [name, "n0"]
        table = command("status").stdout
        assert r"[red]\x1b[2J" in table and "\x1b" not in table
        stranger = command("status", first.address, env={**os.environ, "PEER_SECRET": "x" * 32})
        assert (stranger.returncode, stranger.stdout) == (1, "") and "different secret" in stranger.stderr


def test_secret_is_kept_and_new_is_not():
    kept, new = command("secret").stdout, command("secret", "new").stdout
    assert command("secret").stdout == kept != new and len(new.strip()) >= 32


def test_light_commands_do_not_load_torch():
    code = "import sys, peer.cli, peer.network.client, peer.lab.trial; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


def test_doctor_names_the_layer_that_fails(local):
    def findings(*arguments, **variables):
        finished = command("doctor", *arguments, "--json", env={**os.environ, **variables})
        report = json.loads(finished.stdout)
        assert finished.returncode == (0 if report["ok"] else 1)
        assert all(finding["fix"] for finding in report["findings"] if finding["level"] != "ok")
        return {finding["check"]: finding["level"] for finding in report["findings"]}

    model = mlp()
    with peer.join(model, torch.optim.SGD(model.parameters()), run="digits") as swarm:
        layers = ["name", "from here", "TLS", "run", "model", "back to here", "round trip", "bandwidth"]
        assert findings(swarm.address) == dict.fromkeys(layers, "ok")
        assert findings(swarm.address, "--task", "digits")["model"] == "failed"
        assert findings("--peers", swarm.address, "--run", "other")["run"] == "failed"
        assert findings(swarm.address, "--advertise", addresses(1)[0])["back to here"] == "note"
        assert findings(swarm.address, PEER_SECRET="x" * 32)["TLS"] == "failed"
        assert findings(addresses(1)[0]) == {"name": "ok", "from here": "failed"}
        assert findings() == {"discovery": "failed"}
