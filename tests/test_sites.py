"""A torch.distributed job as one peer, on gloo."""

import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import SECRET, addresses, eventually, flat, mlp, together
from torch import nn

import peer
from peer.address import parse_address
from peer.lab.daemons import free_ports
from peer.network.client import Client
from peer.network.tls import derive_credentials
from peer.training.export import Model
from peer.training.state import State

pytestmark = pytest.mark.usefixtures("local")


def wrap(kind, rank, meeting, seed):
    model = mlp(seed, width=15).double()  # an odd width gives shards of different sizes
    if kind == "plain":
        return model
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def whole(model):
    for module in model.modules():
        getattr(module, "reshard", lambda: None)()
    tensors = [w.full_tensor() if hasattr(w, "full_tensor") else w for w in model.parameters()]
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors]).tolist()


def loss_on(model, seed):
    inputs = torch.randn(16, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()


def step(model, optimizer, seed):
    optimizer.zero_grad()
    loss_on(model, seed).backward()
    optimizer.step()


def short_run(pipe, kind, rank, meeting, place, settings):
    """Both ranks of a site take the same batch, so that it should do just what a plain peer does."""
    model = wrap(kind, rank, meeting, seed=0)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    with peer.join(model, optimizer, run="test", steps=12, scheduler=scheduler, **settings) as swarm:
        while not swarm.done:
            step(model, optimizer, 100 * place + swarm.step)
            if swarm.every(5):
                with swarm.synced(), torch.no_grad():
                    pooled = swarm.average(10.0 * place + rank, weight=1 + rank)
                    validation = float(loss_on(model, 7))
    pipe.send((whole(model), validation, float(pooled), swarm.participants))


def launch(spawn, function, kind, *arguments):
    meeting = Path(f"meeting-{time.monotonic_ns()}").absolute()
    return [spawn(function, kind, rank, meeting, *arguments) for rank in range(1 if kind == "plain" else 2)]


@pytest.mark.parametrize("algorithm", ["tracking", "diloco", "decoupled-momentum"])
def test_sites_do_exactly_what_plain_peers_do(spawn, algorithm):
    def run(kinds):
        places, processes = addresses(2), []
        for place, kind in enumerate(kinds):
            settings = {"name": f"p{place}", "listen": places[place], "peers": places, "min_peers": 2}
            settings |= {"algorithm": algorithm, "local_steps": 3 if algorithm == "diloco" else 1}
            processes += launch(spawn, short_run, kind, place, settings)
        return [process.receive() for process in processes]

    (weights, validation, pooled, _), _ = run(["plain", "plain"])
    assert pooled == 5
    for own_weights, own_validation, pooled, participants in run(["ddp", "fsdp"]):
        assert own_weights == pytest.approx(weights, abs=1e-12)
        assert own_validation == pytest.approx(validation, abs=1e-12)
        assert pooled == pytest.approx((0 + 2 * 1 + 10 + 2 * 11) / 6) and participants == ["p0", "p1"]


def long_run(pipe, kind, rank, meeting, place, settings):
    model = wrap(kind, rank, meeting, seed=place)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with peer.join(model, optimizer, run="test", checkpoint_every=0.2, **settings) as swarm:
        pipe.send((swarm.step, sum(len(state) for state in optimizer.state.values())))
        while not swarm.done:
            step(model, optimizer, swarm.seed + 2 * swarm.step + rank)
            time.sleep(0.01)
            if Path("stop").exists():
                swarm.stop()
        before = whole(model)
    pipe.send((whole(model), before, swarm.digest(), swarm.participants))


@pytest.mark.parametrize("kinds", [("fsdp", "ddp", "fsdp"), ("fsdp", "fsdp", "ddp")])
def test_one_of_three_sites_goes_dark_and_is_reconciled(spawn, kinds):
    places = addresses(3)

    def start(place):
        settings = {"name": f"p{place}", "listen": places[place], "peers": places, "min_peers": 3}
        return launch(spawn, long_run, kinds[place], place, {**settings, "state_dir": f"state-{place}"})

    def seen():
        with Client(parse_address(places[0]), derive_credentials(SECRET)) as client:
            return client.status(30)

    sites = [start(place) for place in range(3)]
    assert [rank.receive()[0] for site in sites for rank in site] == [0] * 6
    eventually(lambda: seen()["step"] > 30 and Path("state-2/checkpoint.safetensors").exists())
    sites[2][1].kill()
    assert sites[2][0].wait() == 1  # any rank's death is the peer's
    eventually(lambda: len(seen()["members"]) == 2)
    dark = seen()
    eventually(lambda: seen()["step"] > dark["step"] + 50 and seen()["exchanges"] > dark["exchanges"] + 5)

    sites[2] = start(2)
    (step_then, moments), other_rank = (rank.receive() for rank in sites[2])
    assert step_then > dark["step"] + 50 and moments == 12 and other_rank == (step_then, moments)
    with Client(parse_address(places[0]), derive_credentials(SECRET)) as client:
        live = Model.of(map(State.unpack, client.export()))
    eventually(lambda: seen()["step"] > step_then + 50)
    Path("stop").touch()
    ends = [rank.receive() for site in sites for rank in site]
    assert all(end[0] == ends[0][0] and end[2:] == (ends[0][2], ["p0", "p1", "p2"]) for end in ends)
    assert all(ends[at][1] == ends[at + 1][1] for at in (0, 2, 4))  # a site's ranks never differ
    final = torch.tensor(ends[0][0])
    assert all((torch.tensor(end[1]) - final).norm() < 0.1 * final.norm() for end in ends)
    model = mlp(width=15).double()
    untrained = loss_on(model, 7)
    model.load_state_dict(live.tensors)
    assert loss_on(model, 7) < untrained / 5
    model.load_state_dict(Model.stored(Path("state-0")).tensors)
    assert flat(model).tolist() == ends[0][0]


def refused(pipe, kind, rank, meeting):
    model = wrap(kind, rank, meeting, seed=0)
    with pytest.raises(peer.UsageError) as error:
        peer.join(model, torch.optim.SGD(model.parameters()), run="test", algorithm="sgd")
    pipe.send(str(error.value))


def test_an_error_on_rank_0_is_raised_on_every_rank(spawn):
    assert all("unknown algorithm" in rank.receive() for rank in launch(spawn, refused, "ddp"))


def gloo_threads_around_a_run(pipe, kind, rank, meeting):
    def count():
        with contextlib.suppress(OSError):  # a thread ended while it was being read
            return sum("gloo_run" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))

    model = wrap(kind, rank, meeting, seed=0)
    optimizer = torch.optim.SGD(model.parameters())
    eventually(lambda: count() == 2)  # a group has two workers
    with peer.join(model, optimizer, run="test", steps=3) as swarm:
        eventually(lambda: count() == 4)
        while not swarm.done:
            step(model, optimizer, rank)
    eventually(lambda: count() == 2)
    with pytest.raises(peer.PeerError) as error:
        swarm.average(1.0)
    pipe.send(str(error.value))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")
def test_a_site_leaves_no_thread_that_could_abort_the_exit(spawn):
    assert all("has left" in rank.receive() for rank in launch(spawn, gloo_threads_around_a_run, "ddp"))


def test_the_example_runs_under_torchrun():
    places, ports = addresses(2), free_ports(2)

    def run(place):
        line = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
        ]
        line += [f"--master-port={ports[place]}", Path(__file__).parents[1] / "examples/multi_gpu.py"]
        own = {"PEER_LISTEN": places[place], "PEER_PEERS": ",".join(places), "PEER_MIN_PEERS": "2"}
        own |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        line.append(["ddp", "fsdp"][place])
        return subprocess.run(line, env=os.environ | own, capture_output=True, text=True, timeout=110)

    ends = together(run, range(2))
    assert [end.returncode for end in ends] == [0, 0], ends
    losses, digests = zip(
        *(re.search(r"loss (\S+), digest (\w+)", end.stdout).groups() for end in ends), strict=True
    )
    assert max(map(float, losses)) < 1 and len(set(digests)) == 1
