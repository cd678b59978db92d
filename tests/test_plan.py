"""`peer plan`."""

import json
import subprocess
import sys

import pytest

from peer.cli import main

PEERS = """
oregon 192.0.2.1 -> tokyo, paris
tokyo  192.0.2.2 -> paris
paris  192.0.2.3 -> lima
lima   192.0.2.4
"""


@pytest.fixture
def plan(monkeypatch, capsys, tmp_path):
    """Runs the command in a folder with a peer file, and gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "peers.txt").write_text(PEERS)

    def run(flags):
        monkeypatch.setattr(sys, "argv", ["peer", "plan", *flags.split()])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def report(plan):
    return lambda flags: json.loads(plan(f"{flags} --json")[1])


@pytest.mark.parametrize(
    ("topology", "row"),
    [
        ("ring", (0.089, 149, 2, 298)),
        ("exponential", (0.571, 16, 6, 96)),
        ("complete", (1, 1, 11, 11)),
        ("finite-time", (1, 5, 4, 4)),
    ],
)
def test_the_chapters_table(report, topology, row):
    found = report(f"--topology {topology} --nodes 12")
    assert (
        round(found["spectral_gap"], 3),
        found["rounds"],
        found["degree"],
        found["consensus"]["models"],
    ) == row
    assert found.get("tau") == (5 if topology == "finite-time" else None)


def test_times_beside_all_reduce(report):
    network = "--model-size 10MB --latency 100ms --bandwidth 10MB/s --local-steps 10 --step-time 2s"
    found = report(f"--topology ring --nodes 8 {network}")
    assert found["round"] == pytest.approx(
        {"models": 2, "bytes": 2e7, "seconds": 2.1, "seconds_per_step": 2.21}
    )
    assert found["consensus"]["seconds"] == pytest.approx(66 * 2.1)
    assert found["all_reduce"]["seconds"] == pytest.approx(0.6 + 1.75)


def test_a_peer_file_names_its_weak_point(plan, report):
    found = report("--peers-file peers.txt")
    assert (found["topology"], found["cut_peers"], found["recommended_tau"]) == ("file", ["paris"], 2)
    assert "paris" in plan("--peers-file peers.txt")[1]
    assert report("--peers-file peers.txt --topology star")["cut_peers"] == ["lima"]  # first by name


def test_a_sequence_is_reported_and_saved(plan, report):
    saved = report("--topology grid --nodes 6 --sequence exact --epsilon 0.25 --save s.json")
    assert saved["epsilon"] == pytest.approx(0.25) and saved["meets_assumptions"]
    assert report("--topology grid --nodes 6 --sequence s.json")["rounds"] == saved["rounds"]
    assert "negative weights" in plan("--topology star --nodes 6 --sequence exact")[1]


def test_one_peer_needs_no_rounds(plan, report):
    assert plan("--nodes 1")[0] == 0 and report("--nodes 1")["rounds"] == 0


def test_a_picture(plan, tmp_path):
    assert plan("--topology one-peer-exponential --nodes 8 --picture g.png")[0] == 0
    assert (tmp_path / "g.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("", "--nodes or --peers-file"),
        ("--nodes 0", "1 to 4096"),
        ("--nodes 12 --topology hypercube", "power of two"),
        ("--nodes 4 --topology file", "needs --peers-file"),
        ("--nodes 5 --peers-file peers.txt", "lists 4"),
        ("--peers-file peers.txt --directed", "route from lima to oregon"),
        ("--nodes 4 --model-size 7", "not a size"),
        ("--nodes 4 --local-steps 0", "--local-steps"),
        ("--nodes 4 --save no/s.json", "cannot write"),
        ("--nodes 4 --picture g.txt", "cannot write"),
        ("--nodes 4 --sequence \x1b[2J", "\\x1b[2J"),
    ],
)
def test_a_wrong_call_gets_one_line(plan, flags, reason):
    status, out, err = plan(flags)
    assert (status, out, err.count("\n")) == (2, "", 1) and reason in err


def test_a_thousand_peers_without_torch():
    flags = ["plan", "--topology", "ring", "--nodes", "1000", "--json"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "peer", *flags], capture_output=True, text=True
    )
    assert json.loads(done.stdout)["rounds"] > 500_000
    assert not {line.split()[-1] for line in done.stderr.splitlines()} & {"torch", "scipy", "matplotlib"}
