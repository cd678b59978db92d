"""`peer.join` in a user's loop, on real sockets."""

import copy
import itertools
import time

import pytest
import torch
from support import addresses, background, eventually, flat, join_all, mlp, regress, seeded, together
from torch import nn
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, OneCycleLR, ReduceLROnPlateau, StepLR

import peer
from peer.tensors.codecs import CODECS

pytestmark = pytest.mark.usefixtures("local")


def swarm_of(count, build=mlp, optimize=lambda weights: SGD(weights, lr=0.02), **settings):
    models = [build(seed) for seed in range(count)]
    optimizers = [optimize(model.parameters()) for model in models]
    return list(zip(join_all(models, optimizers, **settings), models, optimizers, strict=True))


def finish(members):
    together(lambda member: member[0].finish(), members)


def test_a_peer_alone_trains_exactly_as_without_join():
    def train(joined):
        model = mlp()
        optimizer = Adam(model.parameters())
        scheduler = OneCycleLR(optimizer, 0.01, total_steps=50)
        swarm = joined and peer.join(model, optimizer, run="test", steps=50, scheduler=scheduler)
        torch.manual_seed(0)
        for _ in swarm.batches(range(7)) if joined else range(50):
            regress(model, optimizer)
            scheduler.step()
        if joined:
            swarm.finish()
            assert (swarm.step, swarm.total_steps, swarm.participants) == (50, 50, [swarm.name])
        return flat(model), scheduler.last_epoch, type(scheduler)

    plain, joined = train(False), train(True)
    assert torch.equal(plain[0], joined[0])
    assert plain[1:] == joined[1:]


def test_peers_start_from_one_model_and_end_with_the_same_bits():
    members = swarm_of(3, steps=300)
    assert all(torch.equal(flat(members[0][1]), flat(model)) for _, model, _ in members)

    def train(member):
        swarm, model, optimizer = member
        with swarm:
            losses = [regress(model, optimizer, 0.002).item() for _ in swarm.batches([0])]
        assert (swarm.step, swarm.participants) == (300, ["p0", "p1", "p2"])
        assert swarm.total_steps == pytest.approx(900, rel=0.15)
        assert losses[-1] < losses[0] / 5
        return flat(model)

    weights = together(train, members)
    assert all(torch.equal(weights[0], other) for other in weights)


@pytest.mark.parametrize("codec", ["auto", *CODECS])
def test_mixing_keeps_the_sum_and_reaches_agreement(codec):
    members = swarm_of(3, lambda seed: mlp(0, 9000), lambda weights: SGD(weights, lr=0), codec=codec)
    # An edge that opened after the first steps would make a peer that has taken none adopt.
    eventually(lambda: all(len(swarm._trainee.gossip.edges) == 2 for swarm, _, _ in members))
    for index, (_, model, _) in enumerate(members):
        with torch.no_grad():
            model[0].weight += seeded(index, lambda: 0.05 * torch.randn(9000, 8))
    mean = sum(flat(model) for _, model, _ in members) / 3

    def spread():
        for _, _, optimizer in members:
            optimizer.step()
        return max((flat(model) - mean).abs().max() for _, model, _ in members)

    assert spread() > 0.05
    eventually(lambda: spread() < 1e-5)
    finish(members)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(2, 4, 2).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(4)
        self.first, self.tied = nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        self.low = nn.Linear(4, 1, dtype=torch.bfloat16)
        self.scale, self.nothing = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.empty(0))
        self.constant = nn.Parameter(torch.ones(4), requires_grad=False)
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        self.register_buffer("flags", torch.tensor([True, False]))

    def forward(self, inputs):
        hidden = self.norm(self.convolution(inputs.view(-1, 2, 2, 2))).flatten(1) * self.constant
        return self.low(self.tied(self.first(hidden).tanh()).bfloat16()).float() * self.scale


@pytest.mark.parametrize("codec", ["none", "int8", "int1"])
def test_an_awkward_model_trains_and_keeps_its_form(codec):
    members = swarm_of(2, lambda seed: seeded(seed, Awkward), lambda w: Adam(w, 0.02), steps=200, codec=codec)

    def form(model):
        return [
            (id(weight), weight.dtype, weight.stride(), weight.data_ptr()) for weight in model.parameters()
        ]

    def train(member):
        swarm, model, optimizer = member
        before = form(model)
        with swarm:
            for _ in swarm.batches([0]):
                loss = regress(model, optimizer, 0.002)
                assert (model.norm.running_var > 0).all()
        assert form(model) == before and model.tied.weight is model.first.weight
        assert swarm.status()["exchanges"] > 3 and loss < 4
        assert model.eval()(torch.randn(4, 8)).isfinite().all()
        return model.state_dict()

    one, other = together(train, members)
    assert all(torch.equal(one[name], other[name]) for name in one)


def test_frozen_weights_do_not_travel():
    def build(seed):
        base = seeded(0, lambda: nn.Sequential(nn.Linear(8, 500), nn.Linear(500, 500), nn.Linear(500, 8)))
        return nn.Sequential(base.requires_grad_(False), mlp(seed))

    members = swarm_of(2, build)
    for _, (_, model, optimizer) in itertools.product(range(30), members):
        regress(model, optimizer, 0.002)
    finish(members)
    assert members[0][0].status()["bytes_sent"] < 500 * 500 * 4 / 10


def test_unfreezing_is_an_error_and_not_a_silent_split():
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = SGD(model.parameters(), lr=0.01)
    with pytest.raises(peer.UsageError, match="was frozen at join"), peer.join(model, optimizer, run="test"):
        model.requires_grad_(True)
        regress(model, optimizer)


def warmed_up(seed, lr):
    model = mlp(seed)
    optimizer = Adam(model.parameters(), lr)
    return model, optimizer, LambdaLR(optimizer, lambda step: min((step + 1) / 100, 1))


def test_a_joiner_gets_weights_moments_and_the_schedule_but_keeps_its_settings(caplog):
    model, optimizer, scheduler = warmed_up(0, 0.01)
    first = peer.join(model, optimizer, run="test", name="first", scheduler=scheduler)
    for _ in range(39):
        regress(model, optimizer)
    new_model, new_optimizer, new_scheduler = warmed_up(1, 0.02)
    second = peer.join(new_model, new_optimizer, run="test", scheduler=new_scheduler, peers=[first.address])
    assert second.step == 39 and torch.equal(flat(model), flat(new_model))
    assert new_optimizer.param_groups[0]["lr"] == pytest.approx(0.02 * 0.4)
    for old, new in zip(model.parameters(), new_model.parameters(), strict=True):
        assert all(
            torch.equal(value, new_optimizer.state[new][key]) for key, value in optimizer.state[old].items()
        )
    assert "joined run 'test' at step 39 from first" in caplog.text
    assert "initial_lr is 0.02 here and 0.01 in first" in caplog.text
    together(lambda swarm: swarm.finish(), [first, second])


def test_another_optimizer_joins_with_fresh_moments():
    model, other = mlp(0), mlp(1)
    optimizer, other_optimizer = SGD(model.parameters(), 0.01, momentum=0.9), Adam(other.parameters())
    first = peer.join(model, optimizer, run="test")
    regress(model, optimizer)
    second = peer.join(other, other_optimizer, run="test", peers=[first.address])
    assert torch.equal(flat(model), flat(other)) and regress(other, other_optimizer).isfinite()
    together(lambda swarm: swarm.finish(), [first, second])


def test_six_joiners_share_two_donors_which_keep_training(caplog):
    members, training = swarm_of(2, lambda seed: mlp(seed, 5000), lambda weights: Adam(weights, 1e-4)), True

    def keep_training(member):
        while training:
            regress(*member[1:], pause=0.01)

    trainers = [background(keep_training, member) for member in members]
    eventually(lambda: members[0][0].step > 10)

    def join(seed):
        model = mlp(seed, 5000)
        return peer.join(
            model, Adam(model.parameters()), run="test", peers=[swarm.address for swarm, *_ in members]
        )

    joiners = together(join, range(2, 8))
    step = members[0][0].status()["own_steps"]
    eventually(lambda: members[0][0].status()["own_steps"] > step + 5)
    training = False
    assert [trainer.result(20) for trainer in trainers] == [None, None]
    assert all(swarm.step >= 8 for swarm in joiners)
    assert len({line.split(" from ")[1].split(",")[0] for line in caplog.messages if " joined " in line}) >= 2
    together(lambda swarm: swarm.finish(), [*joiners, *(swarm for swarm, *_ in members)])


def test_a_long_download_survives_its_donor_and_happens_once(caplog):
    members = swarm_of(
        2, lambda seed: mlp(seed, 6000), lambda weights: SGD(weights, 1e-4), max_bandwidth="200kB/s"
    )
    model = mlp(5, 6000)
    optimizer, alive = SGD(model.parameters(), 1e-4), list(members)

    def step_all():
        return [regress(*member[1:], pause=0.001) for member in alive]

    step_all()
    joining = background(
        peer.join, model, optimizer, run="test", peers=[swarm.address for swarm, *_ in members]
    )
    uploads = {swarm: swarm._trainee.partners._transfers._uploads for swarm, *_ in members}
    donor = eventually(
        lambda: step_all() and next((member for member in members if uploads[member[0]]), None)
    )
    donor[0].leave()
    alive.remove(donor)
    eventually(lambda: step_all() and joining.done())
    alive.append((joining.result(), model, optimizer))
    eventually(lambda: step_all() and joining.result().status()["exchanges"] > 3)
    assert "took the weights" not in caplog.text
    finish(alive)


@pytest.mark.parametrize("factor", [float("nan"), 1e6])
def test_a_peer_that_blows_up_harms_nobody_and_heals(factor):
    members = swarm_of(3, optimize=lambda weights: Adam(weights, 0.01))

    def step_all():
        for _, model, optimizer in members:
            regress(model, optimizer, 0.001)
        assert all(flat(model).abs().max() < 10 for _, model, _ in members[1:])
        return flat(members[0][1]).abs().max() < 10

    eventually(lambda: step_all() and members[0][0].step > 20)
    members[0][1][0].weight.data.mul_(factor)
    eventually(step_all)
    exchanges = members[0][0].status()["exchanges"]
    eventually(lambda: step_all() and members[0][0].status()["exchanges"] > exchanges + 3)
    members[0][1][0].weight.data.mul_(factor)  # and once more, in the very last step
    finish(members)
    assert all(flat(model).abs().max() < 10 for _, model, _ in members)


def test_models_that_were_trained_apart_are_not_averaged_and_the_loser_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("peer.training.checkpoints.WORTH_KEEPING", 0.0)
    (tmp_path / "peers").write_text("")
    models = mlp(0), mlp(1)
    optimizers = [SGD(model.parameters(), 0.02) for model in models]
    winner = peer.join(models[0], optimizers[0], run="test")
    loser = peer.join(
        models[1], optimizers[1], run="test", peers_file=tmp_path / "peers", state_dir=tmp_path / "s"
    )
    for index in [0] * 50 + [1] * 5:
        regress(models[index], optimizers[index])
    won, lost = flat(models[0]), models[1][0].weight.clone()
    (tmp_path / "peers").write_text(winner.address)
    eventually(lambda: len(winner.members) == 2)
    together(lambda swarm: swarm.finish(), [winner, loser])
    assert all(torch.equal(flat(model), won) for model in models)
    (kept,) = (tmp_path / "s" / "set-aside").iterdir()
    assert torch.equal(peer.training.folder.read_checkpoint(kept).tensors["model/0.weight"], lost)


def test_every_average_and_synced_line_up_at_any_speed():
    def train(member):
        swarm, model, optimizer = member
        index, seen = int(swarm.name[1]), []
        with swarm:
            for _ in swarm.batches([0]):
                regress(model, optimizer, 0.001 + 0.004 * index)
                if swarm.every(50):
                    with swarm.synced():
                        seen.append(flat(model).tolist())
                if swarm.every(30):
                    pooled = swarm.average(index, weight=index + 1)
                    seen.append((pooled, pooled.participants))
        return seen

    seen = together(train, swarm_of(3, steps=300))
    assert seen[0] == seen[1] == seen[2] and len(seen[0]) == 6 + 10
    assert seen[0][0] == (pytest.approx(8 / 6), ["p0", "p1", "p2"])


def test_a_late_joiner_and_an_early_finisher_do_not_block_pooling():
    (place,) = addresses(1)

    def train(own_steps, **settings):
        model, sizes = mlp(), []
        optimizer = SGD(model.parameters(), 0.01)
        with peer.join(model, optimizer, run="test", steps=600, **settings) as swarm:
            started.append(swarm)
            for _ in itertools.islice(swarm.batches([0]), own_steps):
                regress(model, optimizer, 0.004)
                if swarm.every(20):
                    sizes.append(len(swarm.average(1.0, timeout=30).participants))
        return sizes, swarm.digest()

    started = []
    first = background(train, None, listen=place)
    eventually(lambda: started and started[0].step > 50)
    late, digest = train(100, peers=[place])
    assert late.count(2) >= 3
    assert [size for size, _ in itertools.groupby(first.result(60)[0])] == [1, 2, 1]
    assert first.result()[1] == digest


def test_stop_ends_the_run_everywhere():
    def train(member):
        swarm, model, optimizer = member
        with swarm:
            for _ in swarm.batches([0]):
                regress(model, optimizer, 0.001)
                if swarm.name == "p1" and swarm.step >= 20:
                    swarm.stop()
        return swarm.digest()

    assert len(set(together(train, swarm_of(3)))) == 1


def test_total_steps_ends_the_run():
    def train(member):
        with member[0] as swarm:
            return sum(regress(*member[1:], pause=0.003) is not None for _ in swarm.batches([0]))

    assert sum(together(train, swarm_of(3, total_steps=600))) == pytest.approx(600, rel=0.1)


def test_finish_says_whom_it_waits_for():
    (first, *_), (second, *_) = swarm_of(2)
    with pytest.raises(peer.PeerTimeoutError, match="p1 to finish"):
        first.finish(timeout=0.2)
    second.finish()
    assert second.participants == ["p1"]


@pytest.mark.parametrize(("weights", "pauses", "optimum"), [((1, 3), (3, 3), 0.75), ((1, 1), (2, 10), 0.5)])
def test_weight_sets_a_peers_share_and_speed_does_not(weights, pauses, optimum):
    places = addresses(2)

    def train(index):
        model = seeded(0, lambda: nn.Linear(1, 1, bias=False))
        optimizer, trail = SGD(model.parameters(), 0.01), []
        settings = {"listen": places[index], "peers": places, "min_peers": 2, "weight": weights[index]}
        with peer.join(model, optimizer, run="test", steps=900, max_local_steps=3, **settings) as swarm:
            for _ in swarm.batches([0]):
                optimizer.zero_grad()
                (model.weight - index).square().sum().backward()
                optimizer.step()
                trail.append(model.weight.item())
                time.sleep(pauses[index] / 1000)
        assert optimizer.param_groups[0]["lr"] == 0.01
        return torch.tensor(trail[len(trail) // 3 :]).mean()

    assert float(sum(together(train, range(2)))) / 2 == pytest.approx(optimum, abs=0.08)


def test_local_steps_and_max_local_steps_bound_the_exchanges():
    def train(member):
        with member[0] as swarm:
            for _ in range(400):
                regress(*member[1:], pause=pause)
        return swarm.status()["exchanges"]

    pause = 0.002
    assert 1 <= max(together(train, swarm_of(2, local_steps=40))) <= 400 / 40
    pause = 0
    assert min(together(train, swarm_of(2, max_local_steps=2))) >= 400 / 2 / 2


def test_max_bandwidth_caps_what_is_sent():
    started = time.monotonic()
    members = swarm_of(
        2, lambda seed: mlp(0, 20_000), lambda weights: SGD(weights, 1e-5), max_bandwidth="100kB/s"
    )
    while members[0][0].status()["exchanges"] < 30:
        for member in members:
            regress(*member[1:])
    assert members[0][0].status()["bytes_sent"] <= 100e3 * (time.monotonic() - started + 0.2)
    for swarm, *_ in members:
        swarm.leave()


def test_a_per_epoch_scheduler_is_caught_and_can_be_declared():
    def train(every):
        model = mlp()
        optimizer = SGD(model.parameters(), 0.01)
        scheduler = StepLR(optimizer, 1, 0.5)
        with peer.join(model, optimizer, run="test", scheduler=scheduler, scheduler_every=every):
            for _ in range(3):
                for _ in range(10):
                    regress(model, optimizer)
                scheduler.step()
        return optimizer.param_groups[0]["lr"]

    assert train(10) == 0.01 / 8
    with pytest.raises(peer.UsageError, match="scheduler_every=10"):
        train(1)


def test_wrong_calls_are_named():
    model = mlp()
    optimizer = SGD(model.parameters(), 0.01)
    for cause, call in {
        "ReduceLROnPlateau": lambda: peer.join(
            model, optimizer, run="a", scheduler=ReduceLROnPlateau(optimizer)
        ),
        "scheduler": lambda: peer.join(
            model, optimizer, run="a", scheduler=CosineAnnealingLR(SGD(mlp().parameters()), 5)
        ),
        "run": lambda: peer.join(model, optimizer),
        "did you mean 'steps'": lambda: peer.join(model, optimizer, run="a", step=5),
        "none of this model's": lambda: peer.join(mlp(), optimizer, run="a"),
        "extra_state": lambda: peer.join(model, optimizer, run="a", extra_state={"scaler": 3}),
    }.items():
        with pytest.raises(peer.UsageError, match=cause):
            call()


def test_a_joined_model_refuses_to_load_but_its_copy_and_a_second_join_work():
    model = mlp()
    optimizer = SGD(model.parameters(), 0.01)
    for _ in range(2):
        with peer.join(model, optimizer, run="test") as swarm:
            regress(model, optimizer)
            copy.deepcopy(model).load_state_dict(model.state_dict())
            with pytest.raises(peer.UsageError, match="averaged away"):
                model.load_state_dict(model.state_dict())
            with pytest.raises(peer.UsageError, match="already in a swarm"):
                peer.join(model, optimizer, run="test")
            with pytest.raises(peer.UsageError, match="empty"):
                list(swarm.batches([]))
        assert swarm.step == 1
        model.load_state_dict(model.state_dict())


def test_one_peer_with_overflowing_steps_trains_on():
    def train(member):
        swarm, model, optimizer = member
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=1)
        with swarm:
            for turn in swarm.batches(range(3)):
                inputs = torch.randn(16, 8)
                loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
                optimizer.zero_grad()
                scaler.scale(loss * (torch.inf if swarm.name == "p0" and turn else 1)).backward()
                scaler.step(optimizer)
                scaler.update(4.0)
                time.sleep(0.001)
        return loss.item()

    assert max(together(train, swarm_of(2, steps=200))) < 2


def test_logged_metrics_reach_the_others():
    members = swarm_of(2)
    members[0][0].log(loss=torch.tensor(0.5, requires_grad=True), bad=float("nan"))
    eventually(lambda: members[1][0].status()["members"][0]["metrics"] == {"loss": 0.5, "bad": None})
    finish(members)
