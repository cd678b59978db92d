"""`diloco` and `decoupled-momentum`: against references written from their equations, and under faults."""

import math
import os

import numpy as np
import pytest
import torch
from support import addresses, background, eventually, flat, join_all, mlp, regress, seeded, together
from torch import nn

import peer
from peer.lab.simulator.training import VirtualTrainer, simulate
from peer.lab.simulator.wires import Network
from peer.lab.simulator.world import World
from peer.settings import Settings
from peer.tasks import Options, Task
from peer.tasks.task import Shard, build_task
from peer.tensors import devices
from peer.training.choosing import choose

pytestmark = pytest.mark.usefixtures("local")
RATE = 0.02


def network():
    # 130 is cut into tiles with padding and 128 into whole ones; the last bias has fewer than are kept.
    return seeded(0, lambda: nn.Sequential(nn.Linear(128, 130), nn.Tanh(), nn.Linear(130, 3)).double())


def backward(model, place, step):
    generator = torch.Generator().manual_seed(1000 * place + step)
    inputs = torch.randn(8, 128, dtype=torch.float64, generator=generator)
    model.zero_grad()
    (model(inputs) - inputs[:, :3] - place).square().mean().backward()


def trajectories(count, steps, weights=None, **settings):
    """Each real peer's weights after each step."""
    models, places = [network() for _ in range(count)], addresses(count)

    def run(place):
        model, seen = models[place], []
        optimizer = torch.optim.SGD(model.parameters(), RATE)
        own = {"name": f"p{place}", "listen": places[place], "weight": weights[place] if weights else 1}
        with peer.join(model, optimizer, run="test", peers=places, min_peers=count, **own, **settings):
            for step in range(steps):
                backward(model, place, step)
                optimizer.step()
                seen.append(flat(model).numpy())
        return seen

    return np.array(together(run, range(count))).swapaxes(0, 1)


def gradients(x, step):
    model, found = network(), []
    for place, row in enumerate(x):
        nn.utils.vector_to_parameters(torch.from_numpy(row.copy()), model.parameters())
        backward(model, place, step)
        found.append(torch.cat([weight.grad.reshape(-1) for weight in model.parameters()]).numpy())
    return np.array(found)


def diloco_reference(count, steps, period, lr, beta, mixing, fragments=(slice(None),), overlap=0):
    x = np.tile(flat(network()).numpy(), (count, 1))
    anchor, m, due = x.copy(), np.zeros_like(x), {}
    for step in range(1, steps + 1):
        x = x - RATE * gradients(x, step - 1)
        turn, late = divmod(step, period // len(fragments))
        if not late:
            part = fragments[(turn - 1) % len(fragments)]
            due[step + overlap] = part, mixing(turn - 1) @ x[:, part]
        if step in due:
            part, mean = due[step]
            d = anchor[:, part] - mean
            m[:, part] = beta * m[:, part] + d
            anchor[:, part] -= lr * (d + beta * m[:, part])
            x[:, part] = (x[:, part] + anchor[:, part]) / 2 if overlap else anchor[:, part]
        yield x.copy()


def everyone(*weights):
    return lambda _: np.tile(np.array(weights) / sum(weights), (len(weights), 1))


def partner(number):
    pairs = np.eye(4)[np.arange(4) ^ (1 << number % 2)]
    return (np.eye(4) + pairs) / 2


OUTER = {"algorithm": "diloco", "local_steps": 4, "outer_lr": 0.7, "outer_momentum": 0.9, "codec": "none"}
# The flat vector has 260 + 3 + 7 + 1 blocks of 64, and the first half of them ends inside the first matrix.
HALVES = (slice(0, 135 * 64), slice(135 * 64, None))


@pytest.mark.parametrize(
    ("count", "settings", "reference"),
    [
        (3, {"weights": [1, 2, 5]}, {"mixing": everyone(1, 2, 5)}),
        (4, {"topology": "finite-time"}, {"mixing": partner}),
        (2, {"fragments": 2}, {"mixing": everyone(1, 1), "fragments": HALVES}),
        (3, {"fragments": 2, "overlap": 1}, {"mixing": everyone(1, 1, 1), "fragments": HALVES, "overlap": 1}),
    ],
    ids=["exact", "one-partner", "streaming", "overlap"],
)
def test_diloco_matches_its_equations_at_every_step(count, settings, reference):
    seen = trajectories(count, 17, **OUTER, **settings)
    expected = np.array(list(diloco_reference(count, 17, 4, 0.7, 0.9, **reference)))
    print(f"largest error {np.abs(seen - expected).max():.1e}")
    assert np.abs(seen - expected).max() < 1e-12


def test_diloco_with_no_outer_momentum_is_plain_averaging():
    seen = trajectories(2, 6, **{**OUTER, "local_steps": 3, "outer_lr": 1, "outer_momentum": 0})
    local = seen[4] - RATE * gradients(seen[4], 5)
    assert np.abs(seen[5] - local.mean(0)).max() < 1e-14 < np.abs(local[0] - local[1]).max()


@pytest.mark.parametrize(("codec", "error"), [("int8", 0.02), ("int4", 0.3)])
def test_few_bit_payloads_are_near_the_exact_step_and_equal_on_all_peers(codec, error):
    seen, start = trajectories(3, 4, **{**OUTER, "codec": codec})[-1], flat(network()).numpy()
    *_, exact = diloco_reference(3, 4, 4, 0.7, 0.9, everyone(1, 1, 1))
    assert 0 < np.linalg.norm(seen - exact) / np.linalg.norm(exact - start) < error
    assert np.abs(seen - seen[0]).max() < 1e-15


def cosines(side):
    return np.array(
        [
            [
                math.sqrt((2 if k else 1) / side) * math.cos(math.pi * k * (2 * n + 1) / 2 / side)
                for n in range(side)
            ]
            for k in range(side)
        ]
    )


def demo_reference(count, steps):
    """With the residual kept as weights, and one tile at a time."""
    shapes = [((130, 128), (44, 64)), ((1, 130), (1, 44)), ((3, 130), (3, 44)), ((1, 3), (1, 3))]
    x = flat(network()).numpy()
    residuals = [np.zeros((count, *(-(-n // s) * s for n, s in zip(*pair, strict=True)))) for pair in shapes]
    for step in range(steps):
        gradient, at = gradients(np.tile(x, (count, 1)), step), 0
        for ((rows, columns), (height, width)), r in zip(shapes, residuals, strict=True):
            r *= 0.999
            r[:, :rows, :columns] += RATE * gradient[:, at : at + rows * columns].reshape(
                count, rows, columns
            )
            update, left, right = np.zeros(r.shape[1:]), cosines(height), cosines(width)
            for top, start in np.ndindex(len(update) // height, update.shape[1] // width):
                tile = np.s_[top * height : (top + 1) * height, start * width : (start + 1) * width]
                total, senders = np.zeros((2, height, width))
                for own in r:
                    q = left @ own[tile] @ right.T
                    sent = np.abs(q) >= np.sort(np.abs(q), axis=None)[-min(32, q.size)]
                    own[tile] -= left.T @ (q * sent) @ right
                    total, senders = total + q * sent, senders + sent
                update[tile] = left.T @ (total / np.maximum(senders, 1)) @ right
            x[at : at + rows * columns] -= RATE * np.sign(update[:rows, :columns]).ravel()
            at += rows * columns
        yield x.copy()


@pytest.mark.parametrize("piece", [devices.HOST_PIECE, 12_800])  # the first layer in one band, and in two
def test_decoupled_momentum_matches_its_equations_at_every_step(piece, monkeypatch):
    monkeypatch.setattr(devices, "HOST_PIECE", piece)
    seen = trajectories(3, 12, algorithm="decoupled-momentum")
    error = np.abs(seen - np.array(list(demo_reference(3, 12)))[:, None]).max()
    print(f"largest error {error:.1e}")
    assert error < 1e-12 and (seen == seen[:, :1]).all()


def virtual_digits(steps, **settings):
    loaded = Settings(run="digits", steps=steps, min_peers=4, **settings)
    return [build_task("digits", Options(Shard(i, 4), seed=i)) for i in range(4)], loaded, choose(loaded)


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "diloco"},
        {"algorithm": "diloco", "local_steps": 1},
        {"algorithm": "diloco", "fragments": 3, "overlap": 2, "codec": "int4"},
        {"algorithm": "diloco", "grace": 0.05},
        {"algorithm": "diloco", "topology": "finite-time", "codec": "int8"},
        {"algorithm": "decoupled-momentum"},
    ],
    ids=str,
)
def test_digits_with_class_shards_reaches_95_percent(settings):
    often = settings.get("local_steps") == 1 or settings["algorithm"] != "diloco"
    result = simulate(*virtual_digits(250 if often else 600, **settings), 0.01, 0.001, 0, lambda *_: None)
    assert min(own["metrics_before_average"]["accuracy"] for own in result["peers"]) >= 0.95
    assert min(own["exchanges"] for own in result["peers"]) >= 20


def start(count, **settings):
    models = [mlp(0) for _ in range(count)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in models]
    return models, optimizers, join_all(models, optimizers, **settings)


def test_an_asynchronous_round_closes_without_a_peer_that_is_busy_and_heals_it_later():
    models, optimizers, swarms = start(3, algorithm="diloco", local_steps=5, grace=0.2)

    def train(place, steps):
        for _ in range(steps):
            regress(models[place], optimizers[place])

    together(lambda place: train(place, 10), [0, 1])  # the third takes no step meanwhile
    anchors = [swarm._trainee.algorithm.anchor for swarm in swarms]
    assert not torch.allclose(flat(models[0]), flat(models[2])) and anchors[2] is None

    anchors = [{}, {}, {}]  # by version

    def train_until_healed(place):
        algorithm = swarms[place]._trainee.algorithm
        while not (shared := set(anchors[0].copy()) & set(anchors[1].copy()) & set(anchors[2].copy())):
            train(place, 1)
            if algorithm.versions:
                anchors[place].setdefault(algorithm.versions[0], algorithm.anchor.clone())
        return shared

    version = together(train_until_healed, range(3))[0].pop()
    assert all(torch.equal(own[version], anchors[0][version]) for own in anchors)
    together(lambda swarm: swarm.finish(), swarms)


def test_an_asynchronous_round_weighs_each_peer_by_the_steps_that_it_took():
    models, optimizers, swarms = start(2, algorithm="diloco", local_steps=3, grace=60)
    begun = flat(models[0])

    def push(place, amount):
        for weight in models[place].parameters():
            weight.grad = torch.full_like(weight, amount)
        optimizers[place].step()

    fast = background(lambda: [push(0, -1.0) for _ in range(3)])
    eventually(lambda: swarms[1].driver.stepping.waiting_in == 0)
    push(1, 5.0)
    fast.result(60)
    for model in models:
        assert torch.allclose(flat(model), begun + (3 * 0.03 - 1 * 0.05) / 4, atol=1e-6)
    together(lambda swarm: swarm.finish(), swarms)


@pytest.mark.parametrize("algorithm", ["diloco", "decoupled-momentum"])
def test_the_algorithms_state_survives_a_restart(algorithm):
    def train(steps, model, **settings):
        optimizer = torch.optim.SGD(model.parameters(), RATE)
        with pytest.raises(KeyboardInterrupt), peer.join(model, optimizer, run="test", **settings) as swarm:
            while swarm.step < steps:
                backward(model, 0, swarm.step)
                optimizer.step()
            raise KeyboardInterrupt
        return flat(model)

    settings = OUTER if algorithm == "diloco" else {"algorithm": algorithm}
    train(6, network(), state_dir="state", **settings)
    assert torch.allclose(
        train(13, network(), state_dir="state", **settings),
        train(13, network(), **settings),
        rtol=0,
        atol=1e-14,
    )


def bowl(place):
    """A peer's loss is its distance from a point of its own."""
    model, centre = seeded(place, lambda: nn.Linear(8, 8)), torch.eye(8) + 0.1 * place
    return Task(
        model,
        torch.optim.SGD(model.parameters(), 0.05),
        [None],
        loss=lambda _: (model.weight - centre).square().sum() / 2 + model.bias.square().sum(),
        evaluate=lambda: {"distance": (model.weight - torch.eye(8) - 0.2).abs().mean()},
    )


VARIANTS = [
    {"algorithm": "diloco", "local_steps": 4},
    {"algorithm": "diloco", "local_steps": 6, "fragments": 2, "overlap": 2, "codec": "int8"},
    {"algorithm": "diloco", "local_steps": 4, "grace": 0.28},
    {"algorithm": "decoupled-momentum"},
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("WIDE_AREA_SCHEDULES", 8))))
def test_under_random_faults_one_version_is_one_state_and_the_peers_end_on_the_same(seed):
    world = World(seed)
    network, random = Network(world, 0.005, 0.02), world.random
    settings = Settings(run="test", steps=150, min_peers=4, **VARIANTS[seed % len(VARIANTS)])
    trainers, states, last = [], {}, {}

    def launch():
        place = len(trainers)
        trainer = VirtualTrainer(network, f"p{place}", bowl(place % 5), settings, choose(settings))
        algorithm = trainer.trainee.algorithm

        def check():
            if settings.algorithm == "diloco":
                anchor = algorithm.anchor.chunk(settings.fragments or 1)
                found = {version: anchor[fragment] for fragment, version in algorithm.versions.items()}
            else:
                sound = algorithm.version and trainer.task.model.weight.abs().max() < 10
                found = {algorithm.version: flat(trainer.task.model)} if sound else {}
            for version, state in found.items():
                assert torch.equal(states.setdefault(version, state.clone()), state)
            last.setdefault(trainer, []).extend(found)

        trainer.on_step = check
        trainer.launch([other.name for other in trainers], 0.2 * random.choice([1, 1, 1.5]))
        trainers.append(trainer)

    def cut(victim):
        for end in victim.machine.ends[:1]:
            end.reset()

    def replace(victim):
        victim.kill(silently=random.random() < 0.5)
        launch()

    def isolate(victim):
        pairs = [pair for o in trainers for pair in ((victim.name, o.name), (o.name, victim.name))]
        network.blocked.update(pairs)
        world.run(random.uniform(0.1, 7))
        network.unblock(pairs)

    def poison(victim):
        def blow_up(*_):
            victim.task.model.weight.data.mul_(random.choice([math.nan, 1e6]))
            hook.remove()

        hook = victim.task.optimizer.register_step_post_hook(blow_up)
        world.run(3)

    for _ in range(4):
        launch()
    assert world.run_until(lambda: len(last) == 4, 60)
    while max(trainer.trainee.progress.step for trainer in trainers) < 50:
        world.run(random.uniform(0, 2))
        live = [trainer for trainer in trainers if trainer.host.alive and trainer in last]
        if len(live) > 2:
            random.choice([cut, cut, replace, isolate, poison])(random.choice(live))
    live = [trainer for trainer in trainers if trainer.host.alive]
    assert world.run_until(lambda: all(trainer.result for trainer in live), 300)
    assert len({trainer.result["digest"] for trainer in live}) == 1
    assert live[0].result["participants"] == sorted(trainer.name for trainer in live)
    assert live[0].result["metrics"]["distance"] < 0.3
    assert set.intersection(*(set(last[trainer][-20:]) for trainer in live))
