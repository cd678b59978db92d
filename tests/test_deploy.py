"""The shipped deployment files, as far as they can be tried without Docker; deploy/checks does the rest."""

import asyncio
import contextlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import addresses, background, command, eventually, mlp, together

import peer
from peer.address import parse_address
from peer.network.peer_file import read_peer_file
from peer.network.secret import default_secret_path
from peer.settings import Settings, load_settings
from peer.tasks.task import Shard

ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "deploy"


def test_the_three_regions_have_valid_settings_and_share_out_the_data(monkeypatch):
    monkeypatch.chdir(DEPLOY / "regions")
    shards, reachable = set(), {}
    for file in Path().glob("*.env"):
        variables = dict(re.findall(r"^(\w+)=(.*)$", file.read_text(), re.MULTILINE))
        with monkeypatch.context() as machine:
            for variable in variables.items():
                machine.setenv(*variable)
            settings = load_settings({})
        shards.add(Shard.parse(variables["SHARD"]))
        assert settings.name == file.stem and settings.http.host == "127.0.0.1"
        if settings.advertise != "none":
            reachable[settings.name] = settings.listen.port
    assert shards == {Shard(index, 3) for index in range(3)}
    assert {entry.name: entry.address.port for entry in read_peer_file("peers")} == reachable
    assert len(reachable) == 2


@pytest.mark.parametrize("file", ["docker-compose.yml", "deploy/kubernetes.yml", "deploy/replica.py"])
def test_every_variable_is_a_setting(file):
    named = {name.lower() for name in re.findall(r"\bPEER_(\w+)", (ROOT / file).read_text())}
    assert named and named <= Settings.model_fields.keys()


def test_the_guide_has_the_steps_that_its_check_follows(monkeypatch):
    monkeypatch.syspath_prepend(DEPLOY / "checks")
    steps = runpy.run_path(DEPLOY / "checks" / "guide.py")["region_steps"]()
    assert set(steps) == set(re.findall(r'steps\["(.+?)"\]', (DEPLOY / "checks" / "regions.py").read_text()))
    files = re.findall(r'deploy/[^\s"]+', steps["Start"].replace("$REGION", "tokyo"))
    assert files and all((ROOT / file).is_file() for file in files)


def test_processes_that_start_at_once_make_one_secret():
    made = together(lambda _: command("secret").stdout, range(3))
    assert set(made) == {default_secret_path().read_text()}


def test_health_follows_a_peer_from_waiting_to_training_to_gone(local, monkeypatch):
    here, there = addresses(2)
    monkeypatch.setenv("PEER_LISTEN", here)

    def join(**settings):
        model = mlp()
        return peer.join(model, torch.optim.SGD(model.parameters(), 0.1), run="test", min_peers=2, **settings)

    waiting = background(join)
    eventually(lambda: command("health").returncode == 0)
    early = command("health", "--training")
    assert early.returncode == 1 and f"{here} is up, but not training" in early.stderr
    swarms = [background(join, listen=there, peers=[here]).result(60), waiting.result(60)]
    try:
        assert command("health", "--training", there).stdout == "serving\n"
        stranger = command("health", env={**os.environ, "PEER_SECRET": "x" * 32})
        assert stranger.returncode == 1 and "secret" in stranger.stderr
        swarms[1].leave()
        gone = command("health")  # though another peer still runs on this machine
        assert gone.returncode == 1 and "refused" in gone.stderr
    finally:
        for swarm in swarms:
            swarm.leave()


def test_health_does_not_guess_a_port(local):
    refused = command("health")
    assert refused.returncode == 2 and "give the peer's address" in refused.stderr


@pytest.fixture
def replica(tmp_path):
    """Runs the containers' entry point, with the programs around it replaced by scripts."""

    def start(answers=(), **variables):
        show = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
        scripts = {name: f"echo '{answer}'" for name, answer in dict(answers).items()}
        for name, script in {**scripts, "peer": f'exec "{sys.executable}" -c "{show}" "$@"'}.items():
            (tmp_path / name).write_text(f"#!{shutil.which('sh')}\n{script}\n")
            (tmp_path / name).chmod(0o755)
        line = [sys.executable, DEPLOY / "replica.py", "digits"]
        return subprocess.run(line, env={"PATH": str(tmp_path), **variables}, capture_output=True, text=True)

    return start


@pytest.mark.parametrize(
    ("index", "shard", "gpu"), [(0, "0/3", "GPU-a"), (1, "1/3", "GPU-b"), (4, "1/3", "GPU-a")]
)
def test_a_replica_takes_its_folder_shard_and_gpu_from_its_number(replica, index, shard, gpu):
    started = replica({"nvidia-smi": "GPU-a\nGPU-b"}, SHARDS="3", REPLICA_INDEX=str(index), OWN_GPU="1")
    arguments, variables = json.loads(started.stdout)
    assert arguments == ["run", "--shard", shard, "--device", "cuda", "digits"]
    assert variables["PEER_STATE_DIR"] == f"/state/peer-{index + 1}"
    assert variables["CUDA_VISIBLE_DEVICES"] == gpu and ("shares" in started.stderr) == (index >= 2)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"SHARDS": "0"}, "SHARDS"), ({"REPLICA_INDEX": ""}, "REPLICA_INDEX"), ({"OWN_GPU": "1"}, "no GPU")],
)
def test_a_replica_names_what_is_wrong(replica, variables, cause):
    refused = replica(**{"SHARDS": "3", "REPLICA_INDEX": "0", **variables})
    assert refused.returncode == 2 and cause in refused.stderr and not refused.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="needs several loopback addresses")
async def test_the_forwarder_keeps_to_one_host_until_it_dies():
    port = parse_address(addresses(1)[0]).port
    forwarder = runpy.run_path(DEPLOY / "forward.py")["Forwarder"](port)

    async def host(address):
        async def answer(reader, writer):
            with contextlib.closing(writer):
                writer.write(await reader.read() + address.encode())

        return await asyncio.start_server(answer, address, port)

    async def ask():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            writer.write(b"from ")
            writer.write_eof()
            return await reader.read()

    async with (
        await asyncio.start_server(forwarder.serve, "127.0.0.1", port),
        await host("127.0.0.3") as second,
    ):
        forwarder.update({"127.0.0.2", "127.0.0.3"})
        assert await ask() == b"from 127.0.0.3"
        async with await host("127.0.0.2"):
            forwarder.update({"127.0.0.2", "127.0.0.3"})
            assert await ask() == b"from 127.0.0.3"
            second.close()
            assert await ask() == b"from 127.0.0.2"
