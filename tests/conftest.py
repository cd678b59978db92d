import contextlib
import os

import hypothesis
import pytest
import torch
from support import SECRET, Process

import peer

torch.set_num_threads(1)
hypothesis.settings.register_profile(
    "repeatable", deadline=None, derandomize=True, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("repeatable")
hypothesis.settings.register_profile("fuzz", max_examples=5000, derandomize=False)


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch, caplog):
    """No test sees the user's settings or state, or anything but loopback."""
    for name in list(os.environ):
        if name.startswith(("PEER_", "XDG_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "peer")


@pytest.fixture
def local(monkeypatch):
    monkeypatch.setenv("PEER_SECRET", SECRET)
    monkeypatch.setenv("PEER_LISTEN", "127.0.0.1:0")
    monkeypatch.setenv("PEER_MDNS", "false")


@pytest.fixture
def nodes(local):
    """Makes nodes that have met each other."""
    with contextlib.ExitStack() as stack:

        def make(count, **settings):
            made = []
            for index in range(count):
                seeds = [node.address for node in made[:1]]
                node = peer.Node(**{"run": "test", "name": f"n{index}", "peers": seeds, **settings})
                made.append(stack.enter_context(node))
            for node in made:
                node.wait_for(count, timeout=20)
            return made

        yield make


@pytest.fixture
def spawn(local):
    """Starts a function in a real process, and ends it after the test."""
    processes = []

    def start(function, *arguments, **keywords):
        processes.append(Process(function, arguments, keywords))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
