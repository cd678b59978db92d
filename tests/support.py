"""Small models, threads and processes for the tests."""

import json
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import Future

import torch
from torch import nn

import peer
from peer.lab.daemons import free_ports

SECRET = "a secret for the tests, and nothing else"
PATIENCE = 60
_seeding = threading.Lock()


def addresses(count):
    return [f"127.0.0.1:{port}" for port in free_ports(count)]


def eventually(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(0.01)
    return value


def background(function, *arguments, **keywords):
    """On a daemon thread, so that a hang fails one test and not the whole run."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments, **keywords))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def together(function, items):
    return [future.result(2 * PATIENCE) for future in [background(function, item) for item in items]]


def seeded(seed, build):
    with _seeding:
        torch.manual_seed(seed)
        return build()


def mlp(seed=0, width=16):
    return seeded(seed, lambda: nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 1)))


def regress(model, optimizer, pause=0.0):
    """One step towards y = sum(x)."""
    inputs = torch.randn(16, 8)
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    time.sleep(pause)
    return loss


def flat(model):
    return torch.cat([weight.detach().double().reshape(-1) for weight in model.parameters()])


def join_all(models, optimizers, **settings):
    """Swarms that start one run together. The caller's thread may then step each in turn."""
    places = addresses(len(models))

    def join(index):
        own = {"name": f"p{index}", "listen": places[index], "peers": places, "min_peers": len(models)}
        return peer.join(models[index], optimizers[index], run="test", **own, **settings)

    return together(join, range(len(models)))


def command(*arguments, prefix=(), **options):
    line = [*prefix, sys.executable, "-m", "peer", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=170, **options)


def last_json(finished):
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout.splitlines()[-1])


def _child(function, arguments, keywords, environment, folder, pipe):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    torch.set_num_threads(1)
    function(pipe, *arguments, **keywords)


class Process:
    """`function(pipe, ...)` in a process of its own, forked from a server that has torch loaded."""

    def __init__(self, function, arguments, keywords):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["peer.lab.inside"])
        self.pipe, theirs = context.Pipe()
        with theirs:
            packed = (function, arguments, keywords, dict(os.environ), os.getcwd(), theirs)  # noqa: PTH109
            self.process = context.Process(target=_child, args=packed)
            self.process.start()
        self.pid = self.process.pid

    def receive(self):
        assert self.pipe.poll(PATIENCE), "the process said nothing"
        return self.pipe.recv()

    def signal(self, number):
        os.kill(self.pid, number)

    def wait(self):
        self.process.join(PATIENCE)
        return self.process.exitcode

    def kill(self):
        self.process.kill()
        self.process.join()
