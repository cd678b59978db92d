"""Real processes under real signals."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from support import addresses, eventually, mlp, regress
from torch.utils.data import DataLoader

import peer
from peer.training.folder import LATEST, StateFolder, read_checkpoint


def trainer(pipe, index, places, **settings):
    """Trains until told to end, and answers questions between steps."""
    model = mlp(index)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with peer.join(
        model, optimizer, run="test", name=f"p{index}", listen=places[index], peers=places, **settings
    ) as swarm:
        for _ in swarm.batches([0]):
            regress(model, optimizer, 0.003)
            if pipe.poll():
                if pipe.recv() == "stop":
                    swarm.stop()
                else:
                    pipe.send(swarm.status())
    pipe.send((swarm.digest(), swarm.participants))


def ask(process):
    process.pipe.send("status")
    return process.receive()


def names(process):
    return [member["name"] for member in ask(process)["members"]]


def end(processes):
    processes[0].pipe.send("stop")
    (result,) = {repr(process.receive()) for process in processes}
    assert [process.wait() for process in processes] == [0] * len(processes)
    return result


def test_survivors_step_on_while_the_first_peer_is_frozen_and_it_catches_up(spawn):
    places = addresses(3)
    first, *others = peers = [spawn(trainer, index, places, min_peers=3) for index in range(3)]
    eventually(lambda: ask(first)["exchanges"] > 5)
    first.signal(signal.SIGSTOP)
    before = ask(others[0])
    eventually(lambda: ask(others[0])["exchanges"] > before["exchanges"] + 10)
    assert names(others[0]) == ["p0", "p1", "p2"]  # so that much happened before it was given up
    eventually(lambda: names(others[0]) == names(others[1]) == ["p1", "p2"])
    step = ask(others[0])["step"]
    first.signal(signal.SIGCONT)
    eventually(lambda: ask(first)["step"] >= step and ask(first)["own_steps"] < step)
    eventually(lambda: all(names(process) == ["p0", "p1", "p2"] for process in peers))
    assert "['p0', 'p1', 'p2']" in end(peers)


def test_twenty_restarts_leave_no_ghosts(spawn, tmp_path):
    places = addresses(2)
    steady = spawn(trainer, 0, places)
    for turn in range(21):
        restarted = spawn(trainer, 1, places, state_dir=tmp_path / "state", checkpoint_every="50ms")
        assert names(restarted) == ["p0", "p1"]
        if turn == 2:
            descriptors = psutil.Process(steady.pid).num_fds()
        if turn < 20:
            restarted.kill()
    assert names(steady) == ["p0", "p1"]
    eventually(lambda: psutil.Process(steady.pid).num_fds() <= descriptors)
    end([steady, restarted])


SCRIPT = """
{first}
import sys, time, torch, peer
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
swarm = peer.join(model, optimizer, run="test", state_dir="state")
optimizer.step()
{then}
"""


def script(first="", then=""):
    code = SCRIPT.format(first=first, then=then)
    return subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, -signal.SIGINT)])
def test_a_signal_writes_a_checkpoint_even_without_with(local, number, status):
    first = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with script(first, then="print(flush=True); time.sleep(100)") as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(30) == status
    assert read_checkpoint(Path("state") / LATEST).facts["step"] == 1


@pytest.mark.parametrize("first", ["", "import grpc"])
def test_forked_loader_workers_neither_crash_nor_make_noise(local, first):
    then = """
other = torch.nn.Linear(2, 2)
second = peer.join(other, torch.optim.SGD(other.parameters(), 0.1), run="test", peers=[swarm.address])
loader = torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
for epoch in range(40):
    for batch in loader:
        optimizer.step()
assert swarm.status()["exchanges"] > 5 and swarm.status()["graph_changes"] == 1
"""
    with script(first, then) as process:
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == 0, errors
    assert [line for line in errors.splitlines() if not line.startswith("peer: ")] == []


def with_a_stubborn_worker(pipe, place, other, folder):
    model = mlp()
    swarm = peer.join(
        model, torch.optim.SGD(model.parameters()), run="test", listen=place, peers=other, state_dir=folder
    )
    batches = iter(DataLoader(range(9), num_workers=1, multiprocessing_context="fork"))
    next(batches)
    os.kill(worker := batches._workers[0].pid, signal.SIGSTOP)
    pipe.send((swarm.name, worker))
    time.sleep(100)


def test_a_worker_that_outlives_its_parent_holds_nothing(spawn, tmp_path, caplog):
    model, (place,) = mlp(), addresses(1)
    with peer.join(model, torch.optim.SGD(model.parameters()), run="test") as swarm:
        parent = spawn(with_a_stubborn_worker, place, swarm.address, tmp_path / "s")
        _, worker = parent.receive()
        try:
            parent.signal(signal.SIGKILL)
            eventually(lambda: not psutil.pid_exists(parent.pid))
            assert not psutil.Process(worker).net_connections("tcp")
            socket.create_server(("127.0.0.1", int(place.split(":")[1]))).close()
            StateFolder(tmp_path / "s").close()
            eventually(lambda: swarm.members == [swarm.name])
        finally:
            os.kill(worker, signal.SIGKILL)
    assert sum("lost" in line for line in caplog.messages) == 1


def test_a_peer_that_evaluates_for_long_stays_in_and_up_to_date(spawn):
    places, model = addresses(2), mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    busy = spawn(trainer, 0, places, min_peers=2)
    swarm = peer.join(model, optimizer, run="test", name="p1", listen=places[1], peers=places)
    time.sleep(6)  # longer than the silence that ends a link
    status = ask(busy)
    assert status["graph_changes"] == 1 and status["exchanges"] > 20
    assert regress(model, optimizer) > 2 > regress(model, optimizer)
    busy.pipe.send("stop")
    swarm.finish()
