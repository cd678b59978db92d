"""One model with everything that real ones have, under every algorithm, and exported."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import addresses, command, eventually, last_json, mlp, regress, seeded
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import peer
from peer.errors import UsageError
from peer.training.export import Model

pytestmark = pytest.mark.usefixtures("local")
WORDS = 12


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 16)
        self.frozen = seeded(0, lambda: nn.Linear(16, 16)).requires_grad_(False)
        self.norm = nn.BatchNorm1d(16)
        self.narrow = nn.Linear(16, 16, dtype=torch.bfloat16)
        self.head = nn.Linear(16, WORDS)
        self.head.weight = self.embedding.weight

    def forward(self, words):
        hidden = self.norm(self.frozen(self.embedding(words)))
        return self.head(self.narrow(hidden.bfloat16()).float())


def accuracy(model):
    words = torch.arange(WORDS)
    with torch.no_grad():
        logits = model.eval()(words)
    model.train()
    assert logits.isfinite().all() and (model.norm.running_var >= 0).all()
    return float((logits.argmax(1) == (words + 1) % WORDS).float().mean())


def optimizer_of(model):
    rest = [*model.embedding.parameters(), *model.norm.parameters(), model.head.bias]
    return torch.optim.AdamW([{"params": rest}, {"params": model.narrow.parameters(), "lr": 0.01}], lr=0.02)


def train(pipe, place, settings):
    model = Everything()
    frozen, optimizer = model.frozen.weight.clone(), optimizer_of(model)
    words = torch.arange(64 * WORDS) % WORDS
    with peer.join(model, optimizer, run="test", name=f"p{place}", **settings) as swarm:
        pipe.send(joined_at := swarm.step)
        loader = DataLoader(
            TensorDataset(words), 32, shuffle=True, num_workers=1, multiprocessing_context="fork"
        )
        for (batch,) in swarm.batches(loader):
            optimizer.zero_grad()
            cross_entropy(model(batch), (batch + 1) % WORDS).backward()
            optimizer.step()
            if swarm.step >= 30 and place == 0:
                Path("under way").touch()
            if place == 2 and swarm.step >= joined_at + 60 and swarm.status()["exchanges"] >= 8:
                swarm.stop()
    assert model.head.weight is model.embedding.weight and model.narrow.weight.dtype == torch.bfloat16
    assert torch.equal(model.frozen.weight, frozen)
    pipe.send((swarm.digest(), swarm.participants, accuracy(model)))


@pytest.mark.parametrize(
    "settings",
    [
        {"codec": "int1"},
        {"codec": "topk"},
        {"algorithm": "dsgd", "codec": "int8"},
        {"algorithm": "tracking"},
        {"algorithm": "push-sum", "topology": "one-peer-exponential"},
        {"algorithm": "diloco", "local_steps": 6, "fragments": 2, "overlap": 1, "codec": "int4"},
        {"algorithm": "diloco", "local_steps": 6, "topology": "finite-time"},
        {"algorithm": "decoupled-momentum"},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_a_model_with_everything_trains_with_forked_workers_and_a_late_joiner(spawn, settings):
    places = addresses(3)

    def start(place):
        return spawn(train, place, {"listen": places[place], "peers": places, "min_peers": 2, **settings})

    peers = [start(0), start(1)]
    eventually(Path("under way").exists)
    peers.append(start(2))
    assert [child.receive() >= 30 for child in peers] == [False, False, True]
    ends = [child.receive() for child in peers]
    assert ends == [(ends[0][0], ["p0", "p1", "p2"], 1.0)] * 3


def test_export_gives_the_whole_model_from_a_live_peer_and_from_its_folder():
    model = Everything()
    optimizer = optimizer_of(model)
    with peer.join(model, optimizer, run="test", state_dir="state") as swarm:
        cross_entropy(model(torch.arange(WORDS)), torch.arange(WORDS)).backward()
        optimizer.step()
        live = last_json(command("export", swarm.address, "-o", "live.safetensors", "--json"))
    stored = last_json(command("export", "state", "--json"))
    assert (live["step"], live["missing"], stored["step"], stored["missing"]) == (1, [], 1, [])
    for file in ("live.safetensors", "model.safetensors"):
        copy = Everything()
        copy.frozen.weight.zero_()
        copy.load_state_dict(load_file(file))
        assert all(torch.equal(value, copy.state_dict()[name]) for name, value in model.state_dict().items())


def test_a_folder_says_which_frozen_weights_it_lacks_and_is_never_overwritten(monkeypatch):
    monkeypatch.setattr("peer.training.checkpoints.LARGEST_FROZEN", 100)
    model = Everything()
    peer.join(model, optimizer_of(model), run="test", state_dir="state").finish()
    exported = Model.stored(Path("state"))
    assert exported.missing == ["frozen.weight", "frozen.bias"]
    with pytest.raises(UsageError, match="own checkpoints"):
        exported.write(Path("state/checkpoint.safetensors"))
    Path("empty").mkdir()
    with pytest.raises(UsageError, match="no checkpoint yet"):
        Model.stored(Path("empty"))


def test_export_names_the_cause_when_it_cannot(nodes):
    causes = {
        ("no/such/folder",): (2, "no state_dir"),
        ("127.0.0.1:1", "-o", "no/such/file"): (2, "folder that exists"),
        (addresses(1)[0],): (1, "connection refused"),
        (nodes(1)[0].address,): (1, "holds no run's model"),
    }
    for arguments, (status, cause) in causes.items():
        finished = command("export", *arguments)
        assert (finished.returncode, cause in finished.stderr) == (status, True), finished.stderr
    assert not Path("model.safetensors").exists()


@pytest.mark.parametrize("algorithm", ["gossip", "tracking", "decoupled-momentum"])
def test_a_step_with_a_closure_is_the_same_step(algorithm):
    def trained(with_closure):
        model, inputs, calls = mlp(), torch.ones(4, 8), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        def closure():
            optimizer.zero_grad()
            calls.append(loss := model(inputs).square().mean())
            loss.backward()
            return loss

        with peer.join(model, optimizer, run="test", algorithm=algorithm):
            for _ in range(3):
                if with_closure:
                    assert optimizer.step(closure) is calls[-1]
                else:
                    closure()
                    optimizer.step()
        return [float(loss.detach()) for loss in calls]

    assert trained(True) == trained(False) and len(set(trained(True))) == 3


def test_a_scripts_own_checkpoint_sets_the_step_unless_the_folder_is_further():
    def begins_at(resumed_at, steps):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        swarm = peer.join(model, optimizer, run="test", state_dir="state", resumed_at=resumed_at)
        first = swarm.step
        for _ in range(steps):
            regress(model, optimizer)
        swarm.leave()
        return first

    assert [begins_at(40, 5), begins_at(42, 0), begins_at(50, 0)] == [40, 45, 50]
