"""What gossip does where the link is the limit: its forecast, its choice of codec, and abridged states."""

import copy

import pytest
import torch
from support import flat, seeded
from torch import nn

from peer.algorithms.pacing import Pacer, Policy
from peer.errors import PeerError
from peer.lab.simulator.training import VirtualTrainer
from peer.lab.simulator.wires import Network
from peer.lab.simulator.world import World
from peer.settings import Settings
from peer.tasks import Task
from peer.training import abridging
from peer.training.choosing import choose
from peer.training.joining import make_trainee
from peer.training.state import State

SETTINGS = Settings(run="test", steps=100_000, min_peers=2)


def trained(make_optimizer, steps=5, layout=torch.contiguous_format):
    model = seeded(0, lambda: nn.Sequential(nn.Conv2d(16, 16, 3), nn.Flatten(), nn.Linear(16, 80)))
    optimizer = make_optimizer(model.to(memory_format=layout).parameters())
    trainee = make_trainee(model, optimizer, SETTINGS, choose(SETTINGS), lambda: 0.0, lambda: 0.0)
    chance = torch.Generator().manual_seed(0)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 16, 3, 3, generator=chance)).square().mean().backward()
        trainee.before_step(1.0)
        optimizer.step()
        trainee.end_step()
    return model, optimizer, trainee


def forecast(trainee, steps, start=0):
    values = trainee.replica.read(start, trainee.replica.size)
    trainee.gossip.heading.carry(values, start, steps)
    return values - trainee.replica.read(start, trainee.replica.size)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True}, {"maximize": True}, {"betas": (0.7, 0.99)}])
def test_the_forecast_is_where_adam_goes_without_further_gradients(options, layout):
    model, optimizer, trainee = trained(
        lambda weights: torch.optim.Adam(weights, 1e-4, **options), 80, layout
    )
    before, expected = trainee.replica.read(0, trainee.replica.size), forecast(trainee, 3)
    assert torch.equal(forecast(trainee, 3, start=640), expected[640:])
    for _ in range(3):
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()
    moved = trainee.replica.read(0, trainee.replica.size) - before
    large = expected != 0
    assert large.sum() > 0.99 * (model[0].weight.numel() + model[2].weight.numel())
    assert (expected[large] / moved[large] - 1).abs().median() < 0.03


def test_the_forecast_is_bounded_while_the_moments_are_half_written():
    model, optimizer, trainee = trained(lambda weights: torch.optim.AdamW(weights, 0.01))
    optimizer.state[model[0].weight]["exp_avg_sq"].zero_()
    assert 0.08 < forecast(trainee, 1000).abs().max() <= 0.0901


def test_sgd_gets_no_forecast():
    _, _, trainee = trained(lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9))
    assert not forecast(trainee, 3).any()


@pytest.mark.parametrize(("rate", "cost", "codec"), [(1e5, 0.003, "int1"), (1e8, 0.003, "bf16")])
def test_dear_exchanges_do_not_pass_for_a_link_with_room(rate, cost, codec):
    pacer = Pacer(Policy(), 120_000, lambda: 0.001)
    for _ in range(30):
        chosen, weights = pacer.wish(steps_a_second=12, edges=3)
        size = weights // 6 if chosen == "int1" else weights
        pacer.crossed(2 * size, 2 * size / rate + 0.001)
        pacer.worked(weights, 2 * size, cost)
    assert chosen == codec


@pytest.mark.parametrize(("edges", "round_trips"), [(1, 2.0), (4, 0.5)])
def test_edges_share_the_waits_of_a_long_link(edges, round_trips):
    pacer, rate, round_trip = Pacer(Policy("int8"), 10**7, lambda: 0.2), 1e6, 0.2
    for _ in range(30):
        size = 2 * pacer.wish(steps_a_second=50, edges=edges)[1]
        pacer.crossed(size, size / rate + round_trip)
    assert size / rate == pytest.approx(round_trips * round_trip, rel=0.05)


def test_an_abridged_state_trains_on_like_the_whole():
    model, optimizer, trainee = trained(lambda weights: torch.optim.Adam(weights, 1e-3), 50)
    whole, short = trainee.capture(), trainee.capture(abridged=True)
    assert len(short) < 0.3 * len(whole)
    state = State.unpack(short)
    twin, twin_optimizer, joiner = trained(torch.optim.Adam, 0)
    abridging.fill_out(state, joiner.manifest.weights)
    joiner.restore(state, "donor")
    assert torch.equal(twin[0].bias, model[0].bias)
    assert torch.equal(twin[0].weight, model[0].weight.bfloat16().float())
    for own, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        moments, wanted = twin_optimizer.state[own], optimizer.state[theirs]
        assert moments["step"] == 50 and moments["exp_avg"].shape == own.shape
        assert (moments["exp_avg_sq"] / wanted["exp_avg_sq"]).sqrt().log().abs().max() < 0.7


def test_an_abridged_state_of_the_wrong_shape_is_refused():
    _, _, trainee = trained(torch.optim.Adam)
    state = State.unpack(trainee.capture(abridged=True))
    moments = copy.deepcopy(state.get("optimizer"))
    moments["0.weight"][abridging.FACTORED] = (torch.ones(1 << 16), torch.ones(1 << 16))
    state.put("optimizer", moments)
    with pytest.raises(PeerError, match="malformed"):
        abridging.fill_out(state, trainee.manifest.weights)


def regression():
    model = seeded(0, lambda: nn.Linear(160, 160))

    def loss(_):
        inputs = torch.randn(8, 160)
        return (model(inputs) - inputs).square().mean()

    return Task(model, torch.optim.Adam(model.parameters(), 1e-3), [0], loss, dict)


@pytest.mark.parametrize(("uplink", "abridged"), [(20e3, True), (20e6, False)])
def test_a_joiner_gets_the_whole_state_unless_that_would_take_long(uplink, abridged):
    world = World(0)
    network = Network(world, 0.001)
    network.uplink = uplink
    trainers = [
        VirtualTrainer(network, f"p{at}", regression(), SETTINGS, choose(SETTINGS)) for at in range(3)
    ]
    for trainer in trainers[:2]:
        trainer.launch(["p0"], 0.05)
    world.run(8)
    joiner, began = trainers[2], world.now
    joiner.launch(["p0"], 0.05)
    assert world.run_until(lambda: joiner.trainee.progress.total > 0, 60, interval=0.005)
    weights = flat(joiner.task.model)[: 160 * 160]
    assert torch.equal(weights, weights.bfloat16().float()) == abridged
    assert world.now - began < 6  # the whole takes 15 s of the thin link
