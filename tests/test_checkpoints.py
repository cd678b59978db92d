import contextlib
import resource
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from support import addresses, background, eventually, flat, mlp, regress, together
from torch import nn
from torch.optim import Adam

import peer
from peer.training.export import Model
from peer.training.folder import FORMAT, LATEST, PREVIOUS, read_checkpoint
from peer.training.state import State

pytestmark = pytest.mark.usefixtures("local")
STORED = Path(__file__).parent / "stored"


class Notes:
    def __init__(self, content=None):
        self.content = content

    def state_dict(self):
        return {"content": self.content}

    def load_state_dict(self, state):
        self.content = state["content"]


def session(folder, steps_to_take, seed=0, width=16, end="leave", **keywords):
    model = mlp(seed, width)
    optimizer = Adam(model.parameters(), 0.01)
    swarm = peer.join(model, optimizer, **{"run": "test", "state_dir": folder, **keywords})
    for _ in range(steps_to_take):
        regress(model, optimizer)
    if end:
        getattr(swarm, end)()
    return swarm, model, optimizer


@pytest.fixture(autouse=True)
def short_discovery(monkeypatch):
    monkeypatch.setattr("peer.training.joining.DISCOVERY_WINDOW", 0.0)


def test_resuming_restores_everything(tmp_path, caplog):
    content = {
        1: (2.5, None, b"\xff", {"a"}),
        "array": np.arange(3),
        "tensor": torch.tensor([1j]),
        "inf": np.inf,
    }
    first, model, optimizer = session(tmp_path, 20, extra_state={"notes": Notes(content)})
    second, new_model, new_optimizer = session(tmp_path, 0, seed=1, extra_state={"notes": (notes := Notes())})
    assert (second.name, second.step) == (first.name, 20) and second.seed != first.seed
    assert torch.equal(flat(model), flat(new_model))
    assert repr(optimizer.state_dict()) == repr(new_optimizer.state_dict())
    assert repr(notes.content) == repr(content)
    assert "resumed run 'test' at step 20" in caplog.text


def test_a_finished_run_says_so_and_goes_on_only_if_asked(tmp_path, caplog):
    first, *_ = session(tmp_path, 10, steps=10, end="finish")
    again, *_ = session(tmp_path, 0, seed=1, steps=10, peers=addresses(1), end=None)
    assert again.done and "already finished" in caplog.text
    again.finish()
    assert (again.digest(), again.participants) == (first.digest(), [first.name])
    assert session(tmp_path, 5, steps=20)[0].step == 15
    assert session(tmp_path, 1, steps=20, fresh=True)[0].step == 1
    assert sorted(read_checkpoint(path).facts["step"] for path in (tmp_path / "set-aside").iterdir()) == [
        10,
        15,
    ]


def test_a_folder_serves_one_peer_one_run_and_one_model(tmp_path):
    swarm, *_ = session(tmp_path, 1, end=None)
    with pytest.raises(peer.UsageError, match="another peer is using"):
        session(tmp_path, 0)
    swarm.leave()
    with pytest.raises(peer.UsageError, match="of run 'test', not 'other'"):
        session(tmp_path, 0, run="other")
    with pytest.raises(peer.UsageError, match=r"another model.*\[16, 8\].*\[4, 8\]"):
        session(tmp_path, 0, width=4)
    assert session(tmp_path, 0)[0].step == 1


def test_state_that_cannot_be_stored_is_refused_at_join(tmp_path):
    with pytest.raises(peer.UsageError, match="'notes' holds a object"):
        session(tmp_path, 0, extra_state={"notes": Notes(object())})


def test_a_truncated_checkpoint_falls_back_and_is_never_a_fresh_start(tmp_path, caplog):
    session(tmp_path, 5)
    session(tmp_path, 5)
    (tmp_path / LATEST).write_bytes((tmp_path / LATEST).read_bytes()[:-10])
    assert session(tmp_path, 0)[0].step == 5 and "is damaged" in caplog.text
    for name in (LATEST, PREVIOUS):
        (tmp_path / name).write_bytes(b"")
    with pytest.raises(peer.UsageError, match="is damaged"):
        session(tmp_path, 0)


def test_broken_weights_never_replace_a_good_checkpoint(tmp_path):
    session(tmp_path, 5)
    swarm, model, _ = session(tmp_path, 5, end=None)
    model[0].weight.data.fill_(torch.nan)
    swarm.leave()
    assert read_checkpoint(tmp_path / LATEST).facts["step"] == 5


def on_a_full_disk(pipe, folder):
    swarm, *_ = session(folder, 5, end=None)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
    with pytest.raises(peer.PeerError) as error:
        swarm.finish()
    pipe.send(str(error.value))


def test_a_full_disk_is_an_error_and_keeps_the_last_checkpoint(tmp_path, spawn):
    session(tmp_path / "s", 5)
    child = spawn(on_a_full_disk, tmp_path / "s")
    assert "cannot write" in child.receive() and child.wait() == 0
    assert session(tmp_path / "s", 0)[0].step == 5
    assert {path.name for path in (tmp_path / "s").iterdir()} <= {"lock", "name", LATEST, PREVIOUS}


def always_writing(pipe, folder):
    peer.training.joining.DISCOVERY_WINDOW = 0.0
    swarm, model, optimizer = session(folder, 0, width=20_000, checkpoint_every="1ms", end=None)
    while not any(folder.glob("*.safetensors")):
        regress(model, optimizer)
    pipe.send(swarm.step)
    for _ in range(100_000):
        regress(model, optimizer)


def test_kills_during_checkpoints_leave_one_that_loads(tmp_path, spawn):
    steps = []
    for turn in range(6):
        child = spawn(always_writing, tmp_path / "s")
        steps.append(child.receive())
        time.sleep(0.05 + 0.013 * turn)
        child.kill()
    assert steps[1:] == sorted(steps[1:]) and steps[-1] > 0
    assert not (tmp_path / "s" / "set-aside").exists()


@pytest.mark.parametrize("first_to_start", range(3))
@pytest.mark.parametrize("others", [0, 12])
def test_the_most_advanced_state_wins_in_any_start_order(tmp_path, first_to_start, others):
    """The two others are fresh, or were stopped earlier in the same run."""
    if others:
        session(tmp_path / "0", others)
        for index in (1, 2):
            shutil.copytree(tmp_path / "0", tmp_path / str(index))
    best = flat(session(tmp_path / "0", 20)[1])
    places, joins = addresses(3), {}
    for index in [(first_to_start + turn) % 3 for turn in range(3)]:
        own = {"name": f"p{index}", "listen": places[index], "peers": places, "end": None}
        joins[index] = background(session, tmp_path / str(index), 0, seed=index, **own)
        time.sleep(0.1)
    swarms = [join.result(30) for join in joins.values()]
    # On a busy machine a peer with a checkpoint may begin before it has met the others.
    eventually(lambda: all(len(swarm._engine.stack.overlay.neighbours) == 2 for swarm, *_ in swarms))
    together(lambda member: member[0].finish(), swarms)
    assert all(torch.allclose(flat(model), best) and swarm.step == others + 20 for swarm, model, _ in swarms)


def stored_model():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    return model, Adam(model.parameters(), 0.5)


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_state_folder_of_each_format_opens_whole(tmp_path, version):
    shutil.copytree(STORED / f"format-{version}", tmp_path / "s")
    assert Model.stored(tmp_path / "s").tensors.keys() == stored_model()[0].state_dict().keys()
    (model, optimizer), notes = stored_model(), Notes()
    swarm = peer.join(model, optimizer, run="stored", state_dir=tmp_path / "s", extra_state={"notes": notes})
    swarm.leave()
    assert (swarm.name, swarm.step, notes.content) == ("keeper", 3, {"epoch": (1, "a")})
    assert model[0].weight.tolist() == [[1, 2], [3, 4]] and model[1].running_var.tolist() == [5, 6]
    assert optimizer.state[model[0].weight]["exp_avg"].tolist() == [[7, 7], [7, 7]]
    assert optimizer.state[model[0].weight]["step"] == model[1].num_batches_tracked == 3


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    save_file({"x": torch.ones(1)}, tmp_path / LATEST, {"peer_format": str(FORMAT + 1)})
    with pytest.raises(peer.UsageError, match="newer version"):
        session(tmp_path, 0)
    assert (tmp_path / LATEST).exists()


def mutated(original, data):
    content = bytearray(original[: data.draw(st.just(len(original)) | st.integers(0, len(original)))])
    for at, value in data.draw(
        st.lists(st.tuples(st.integers(0, len(original)), st.integers(0, 255)), max_size=3)
    ):
        content[at : at + 1] = [value]
    return content


@given(st.data())
def test_a_damaged_checkpoint_reads_right_or_not_at_all(tmp_path, data):
    original = STORED / "format-1" / LATEST
    (tmp_path / "damaged").write_bytes(mutated(original.read_bytes(), data))
    with contextlib.suppress(peer.UsageError):
        state, expected = read_checkpoint(tmp_path / "damaged"), read_checkpoint(original)
        assert state.facts == expected.facts
        assert all(torch.equal(state.tensors[name], tensor) for name, tensor in expected.tensors.items())


@given(st.data())
def test_a_damaged_transfer_stays_within_its_bytes(data):
    packed = mutated(bytes(read_checkpoint(STORED / "format-1" / LATEST).pack()), data)
    with contextlib.suppress(peer.PeerError):
        assert sum(tensor.nbytes for tensor in State.unpack(memoryview(packed)).tensors.values()) <= len(
            packed
        )
