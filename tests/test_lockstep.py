"""`neighbor_average` and the lockstep algorithms, on real sockets and on virtual ones."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import addresses, background, command, eventually, join_all, last_json, mlp, regress, together
from torch import nn

import peer
from peer.graphs import Mixing, build_mixing, save_sequence
from peer.lab.simulator.training import VirtualTrainer
from peer.lab.simulator.wires import Network
from peer.lab.simulator.world import World
from peer.settings import Settings
from peer.tasks import Task
from peer.training.choosing import choose

pytestmark = pytest.mark.usefixtures("local")
EXAMPLE = f"{Path(__file__).parents[1] / 'examples/algorithm.py'}:ExactDiffusion"
START = np.random.default_rng(7).standard_normal((12, 5))


def errors_by_round(swarm, rounds):
    swarm = sorted(swarm, key=lambda node: node.name)
    mean = START[: len(swarm)].mean(0)

    def run(place):
        row, errors = torch.from_numpy(START[place].copy()), []
        with swarm[place]:  # each leaves as soon as it has done its own rounds
            for _ in range(rounds):
                swarm[place].neighbor_average(row, timeout=60)
                errors.append(np.linalg.norm(row.numpy() - mean))
        return errors

    return np.max(together(run, range(len(swarm))), axis=0)


@pytest.mark.parametrize(("topology", "gap", "rounds"), [("ring", 0.089, 149), ("exponential", 0.571, 16)])
def test_twelve_peers_give_the_chapters_table(nodes, topology, gap, rounds):
    swarm = nodes(12, topology=topology, mixing_weights="uniform")
    errors = errors_by_round(swarm, rounds)
    assert errors[-1] < 1e-6 <= errors[-2]
    assert round(swarm[0].status()["spectral_gap"], 3) == gap


def test_twelve_peers_agree_exactly_after_five_finite_time_rounds(nodes):
    errors = errors_by_round(nodes(12, topology="finite-time"), 5)
    assert errors[-1] < 1e-12 and errors[-2] > 0.01


def test_peers_learn_a_sequence_over_their_own_links(nodes):
    learned = errors_by_round(nodes(6, topology="ring", sequence="learned-by-peers", tau=3), 6)
    assert learned[-1] < errors_by_round(nodes(6, topology="ring"), 6)[-1] / 3


def test_tensors_travel_on_the_topologys_edges_only(nodes):
    swarm = nodes(4, topology="path")
    results = together(lambda node: node.neighbor_average(torch.ones(500_000), timeout=30), swarm)
    assert [result.participants for result in results[:2]] == [["n0", "n1"], ["n0", "n1", "n2"]]
    assert [round(node.status()["bytes_received"] / 2e6) for node in swarm] == [1, 2, 2, 1]
    assert swarm[0].status()["disagreement"] == 0


def test_a_timeout_or_a_mismatch_leaves_the_input_and_the_next_round_works(nodes):
    swarm, tensor = nodes(2), torch.zeros(2)
    with pytest.raises(peer.PeerTimeoutError):
        swarm[0].neighbor_average(tensor, timeout=0.2)
    # A call that overlaps the giving up would merely miss its neighbour.
    fences = swarm[1]._neighbourhood.lockstep._fences
    eventually(lambda: [list(fence.rank) for fence in fences.copy().values()] == [[2]])

    def run(place):
        with pytest.raises(peer.PeerError, match="other tensors"):
            swarm[place].neighbor_average(torch.zeros(1 + place), timeout=20)
        return float(swarm[place].neighbor_average(torch.tensor(float(place)), timeout=20))

    assert together(run, range(2)) == [0.5, 0.5] and not tensor.any()


def test_a_hypercube_that_loses_a_peer_falls_back_to_a_graph_that_fits(nodes, caplog):
    swarm, tensors = nodes(4, topology="hypercube"), [torch.tensor(float(place)) for place in range(4)]
    together(lambda place: swarm[place].neighbor_average(tensors[place]), range(4))
    swarm[0].close()
    eventually(lambda: all(len(node.members) == 3 for node in swarm[1:]))

    def run(place):
        with swarm[place]:
            return [
                swarm[place].neighbor_average(tensors[place], timeout=20).participants for _ in range(20)
            ][10]

    assert together(run, [1, 2, 3]) == [["n1", "n2", "n3"]] * 3
    assert max(tensors[1:]) - min(tensors[1:]) < 1e-5 and "3 peers mix on" in caplog.text


def test_peers_that_cannot_link_mix_on_the_links_that_they_have(nodes):
    (hub,) = nodes(1, topology="ring")
    hidden = [
        peer.Node(run="test", name=f"h{i}", peers=[hub.address], advertise="none", topology="ring")
        for i in range(2)
    ]

    def run(place):
        tensor = torch.tensor(float(place))
        with (node := [hub, *hidden][place]):
            node.wait_for(3, timeout=20)
            for _ in range(50):
                node.neighbor_average(tensor, timeout=30)
        return float(tensor)

    assert together(run, range(3)) == pytest.approx([1.0] * 3, abs=1e-5)


def problem(count):
    """Dissimilar quadratics: peer k has the gradient curvatures[k] * (x - targets[k])."""
    chance = np.random.default_rng(0)
    return chance.uniform(0.5, 2, (count, 3)), chance.standard_normal((count, 3)) + 2


def optimum(count, live):
    curvatures, targets = (part[live] for part in problem(count))
    return (curvatures * targets).sum(0) / curvatures.sum(0)


def quadratic(count, place, noise=0.0):
    curvature, target = (torch.from_numpy(part[place]) for part in problem(count))
    model = nn.ParameterList([torch.ones(3, dtype=torch.float64)])
    chance = torch.Generator().manual_seed(place)

    def loss(_=None):
        jitter = noise * torch.randn(3, generator=chance, dtype=torch.float64)
        return (curvature * (model[0] - target) ** 2 / 2 + jitter * model[0]).sum()

    return Task(model, torch.optim.SGD(model.parameters(), 0.1), [0], loss, dict)


def step(task):
    task.optimizer.zero_grad()
    task.loss(0).backward()
    task.optimizer.step()
    return task.model[0].detach().numpy().copy()


def reference(algorithm, matrices, steps, local_steps):
    """The equations in matrix form, one row a peer."""
    curvatures, targets = problem(len(matrices[0]))
    x, mass, mu = np.ones_like(targets), np.ones((len(targets), 1)), 0.1
    z, g = x, mu * curvatures * (x - targets)
    for at in range(steps):
        mixes = (at + 1) % local_steps == 0
        a = matrices[at // local_steps % len(matrices)] if mixes else np.eye(len(x))
        gradient = curvatures * (x - targets)
        if algorithm == "tracking":
            x = a @ (x - g)
            g = a @ (g + mu * curvatures * (x - targets) - mu * gradient)
        else:
            z, mass = a @ (z - mu * gradient), a @ mass
            x = z / mass
        yield x


def ring(count):
    return [(np.eye(count) + np.roll(np.eye(count), 1, 0) + np.roll(np.eye(count), -1, 0)) / 3]


ONE_WAY = np.array([[2, 0, 3], [2, 3, 0], [2, 3, 3]]) / 6


@pytest.mark.parametrize(
    ("algorithm", "settings", "matrices"),
    [
        ("dsgd", {"topology": "ring"}, ring(5)),
        ("dsgd", {"topology": "finite-time", "local_steps": 3}, build_mixing("finite-time", 5).matrices),
        ("tracking", {"topology": "ring"}, ring(5)),
        ("tracking", {"topology": "finite-time"}, build_mixing("finite-time", 6).matrices),
        (
            "tracking",
            {"topology": "file", "sequence": "learned", "tau": 2},
            build_mixing("file", 3, edges=[(0, 1), (1, 2)], sequence="learned", tau=2).matrices,
        ),
        ("push-sum", {"topology": "one-peer-exponential"}, build_mixing("one-peer-exponential", 5).matrices),
        ("push-sum", {"topology": "file"}, [ONE_WAY]),
    ],
)
def test_real_peers_match_the_matrix_form_at_every_iteration(algorithm, settings, matrices):
    count, places = len(matrices[0]), addresses(len(matrices[0]))
    edges = ["-> p1, p2", "-> p2", "-> p0"] if algorithm == "push-sum" else ["-> p1", "-> p2", ""]
    Path("peers").write_text("".join(f"p{at} {places[at]} {edges[at]}\n" for at in range(3)))

    def run(place):
        task = quadratic(count, place)
        found = {"peers_file": "peers"}  # the file gives each its name, and the number to wait for
        given = {"name": f"p{place}", "peers": places, "min_peers": count}
        own = {"listen": places[place], **settings, **(found if settings["topology"] == "file" else given)}
        with peer.join(task.model, task.optimizer, run="test", steps=60, algorithm=algorithm, **own) as swarm:
            return [step(task) for _ in swarm.batches([0])]

    iterates = np.array(together(run, range(count))).transpose(1, 0, 2)
    expected = np.array(list(reference(algorithm, matrices, 60, settings.get("local_steps", 1))))
    print("largest error", np.abs(iterates - expected).max())
    assert np.abs(iterates - expected).max() < 1e-10


def test_peers_that_start_together_all_take_every_step_however_late_a_link_comes_up():
    settings = Settings(
        run="test", algorithm="push-sum", topology="one-peer-exponential", steps=12, min_peers=5
    )
    for seed in range(20):
        world = World(seed)
        network = Network(world, 0.001, 0.05)
        trainers = [
            VirtualTrainer(network, f"p{at}", quadratic(5, at), settings, choose(settings)) for at in range(5)
        ]
        for trainer in trainers:
            trainer.launch(["p0"], 0.001)
            world.run(world.random.uniform(0, 0.1))
        assert world.run_until(lambda swarm=trainers: all(trainer.result for trainer in swarm), 60)
        assert [trainer.trainee.progress.own_steps for trainer in trainers] == [12] * 5, seed


def solver(pipe, place, places, algorithm):
    task = quadratic(4, place)
    own = {"name": f"p{place}", "listen": places[place], "peers": places, "min_peers": 4, "topology": "ring"}
    with peer.join(task.model, task.optimizer, run="test", algorithm=algorithm, **own) as swarm:
        for _ in range(100_000):
            weights = step(task)
            if pipe.poll() and pipe.recv():
                pipe.send((swarm.step, weights))


def look(processes, live):
    for process in processes:
        process.pipe.send(True)
    steps, weights = zip(*(process.receive() for process in processes), strict=True)
    return min(steps), np.square(np.array(weights) - optimum(4, live)).sum(1).mean()


def test_tracking_follows_the_optimum_through_a_death_and_a_return(spawn):
    places = addresses(4)
    peers = [spawn(solver, place, places, "tracking") for place in range(4)]
    eventually(lambda: look(peers, [0, 1, 2, 3])[1] < 1e-20)
    peers[0].kill()
    assert np.square(optimum(4, [1, 2, 3]) - optimum(4, [0, 1, 2, 3])).sum() > 0.01
    eventually(lambda: look(peers[1:], [1, 2, 3])[1] < 1e-20)
    peers[0] = spawn(solver, 0, places, "tracking")
    eventually(lambda: look(peers, [0, 1, 2, 3])[1] < 1e-20)


def test_dsgd_keeps_its_bias(spawn):
    places = addresses(4)
    peers = [spawn(solver, place, places, "dsgd") for place in range(4)]
    eventually(lambda: look(peers, [0, 1, 2, 3])[0] > 400)
    print("MSD", msd := look(peers, [0, 1, 2, 3])[1])
    assert 1e-4 < msd < 1


def offset_under_cuts(topology):
    """How far from the optimum the time-averaged weights are, once 40 cuts are over."""
    world, count, trail = World(0), 5, []
    network = Network(world, 0.002, 0.004)
    settings = Settings(run="test", algorithm="tracking", topology=topology, steps=1600, min_peers=count)
    tasks = [quadratic(count, place, noise=0.3) for place in range(count)]
    trainers = [
        VirtualTrainer(network, f"p{at}", task, settings, choose(settings)) for at, task in enumerate(tasks)
    ]
    for trainer in trainers:
        trainer.launch(["p0"], 0.002)
    trainers[0].on_step = lambda: trail.append(tasks[0].model[0].detach().numpy().copy())
    world.run_until(lambda: len(trail) > 20, 60)
    for _ in range(40):
        world.run(world.random.uniform(0, 0.3))
        for end in world.random.choice(trainers).machine.ends[:1]:
            end.reset()
    settled = len(trail) + 100
    assert (
        world.run_until(lambda: all(trainer.result for trainer in trainers), 200)
        and len(trail) > settled + 600
    )
    return np.abs(np.mean(trail[settled:], 0) - optimum(count, slice(None))).max()


@pytest.mark.parametrize("topology", ["ring", "finite-time"])
def test_tracking_does_not_drift_with_noise_and_cut_exchanges(topology):
    print("offset", offset := offset_under_cuts(topology))
    assert offset < 0.015


def test_without_its_restart_tracking_would_drift(monkeypatch):
    monkeypatch.setattr(
        "peer.algorithms.tracking.Tracking.restart", lambda self: vars(self).setdefault("correction", 0.0)
    )
    monkeypatch.setattr(
        "peer.algorithms.tracking.Tracking.steps", property(lambda _: 1, lambda *_: None), raising=False
    )
    assert offset_under_cuts("ring") > 0.03


@pytest.mark.parametrize("algorithm", ["dsgd", "tracking", "push-sum"])
def test_collective_calls_a_joiner_and_a_blow_up_do_not_stall_lockstep(algorithm):
    places, swarms = addresses(3), {}

    def run(place):
        model = nn.Sequential(nn.BatchNorm1d(8), mlp(place))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        own = {"listen": places[place], "peers": places, "min_peers": 2, "algorithm": algorithm}
        losses = []  # BatchNorm on 16 samples makes any one of them noisy
        with peer.join(model, optimizer, run="test", steps=300, **own) as swarms[place]:
            for own_step, _ in enumerate(swarms[place].batches([0])):
                losses.append(regress(model, optimizer, 0.005).item())
                if (place, own_step) == (1, 150):
                    model[0].weight.data.fill_(torch.nan)
                if swarms[place].every(25):
                    swarms[place].average(1.0, timeout=30)
        assert np.mean(losses[-40:]) < 2 and len(swarms[place].participants) == 3
        return swarms[place].digest()

    founders = [background(run, place) for place in range(2)]
    eventually(lambda: swarms and swarms.get(0) and swarms[0].step > 20)
    assert {run(2)} == {founder.result(60) for founder in founders}


def test_gossip_honours_the_topology():
    models = [mlp(0) for _ in range(4)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in models]
    swarms = join_all(models, optimizers, topology="path")
    eventually(
        lambda: (
            [len(swarm._trainee.gossip.edges) for swarm in swarms] == [1, 2, 2, 1]
            or not list(map(regress, models, optimizers))
        )
    )
    assert swarms[0].status()["spectral_gap"] == pytest.approx(build_mixing("path", 4).spectral_gap)
    assert [edge._name for edge in swarms[0]._trainee.gossip.edges] == ["p1"]
    together(lambda swarm: swarm.finish(), swarms)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"topology": "file", "peers_file": "split", "name": "a"}, "not connected"),
        ({"topology": "star", "mixing_weights": "uniform", "min_peers": 4}, "not doubly stochastic"),
        ({"topology": "complete", "sequence": "lopsided.json"}, "not doubly stochastic"),
        ({"topology": "hypercube", "min_peers": 6}, "power of two"),
        ({"topology": "star", "sequence": "exact", "min_peers": 5}, "unsafe for training"),
        ({"topology": "file"}, "needs peers_file"),
        ({"codec": "int1"}, "takes none, bf16, int8"),
        ({"algorithm": "push-sum", "codec": "int8"}, "lossless"),
        ({"algorithm": "decoupled-momentum", "local_steps": 2}, "every step"),
        ({"algorithm": "diloco", "codec": "int1"}, "takes none, bf16, int8, int4"),
        ({"algorithm": "diloco", "fragments": 31}, "more than local_steps"),
        ({"algorithm": "diloco", "fragments": 10, "overlap": 4}, "more than the 3 steps"),
        ({"algorithm": "diloco", "topology": "ring", "grace": 1}, "need the exact mean"),
        ({"outer_lr": 0.7}, "only diloco"),
        ({"algorithm": "gossip", "sequence": "exact"}, "gossip takes no sequence"),
        ({"algorithm": "pathlib:Path"}, "not a subclass"),
        ({"algorithm": "sgd"}, "unknown algorithm"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(settings, cause):
    Path("split").write_text("a 127.0.0.1:1 -> b\nb 127.0.0.1:2\nc 127.0.0.1:3\n")
    save_sequence(Mixing((np.array([[0.5, 0.5], [0.9, 0.1]]),)), "lopsided.json")
    model = mlp()
    with pytest.raises(peer.UsageError, match=cause):
        peer.join(
            model, torch.optim.SGD(model.parameters()), run="test", **{"algorithm": "tracking", **settings}
        )


def test_nodes_on_a_wrong_hypercube_or_another_topology_are_refused(nodes):
    swarm = nodes(3, topology="hypercube")
    for node in swarm:
        with pytest.raises(peer.UsageError, match="power of two"):
            node.neighbor_average(torch.ones(1), timeout=20)
        fences = swarm[1]._neighbourhood.lockstep._fences  # the next has heard that this epoch was given up
        eventually(lambda fences=fences: any(len(fence.rank) == 1 for fence in fences.copy().values()))
    with (
        pytest.raises(peer.RefusedError, match=r"hypercube.*ring"),
        peer.Node(run="test", topology="ring", peers=[swarm[0].address]) as node,
    ):
        node.wait_for(2, timeout=20)


def test_a_users_algorithm_gives_the_same_in_the_simulator_and_on_daemons():
    flags, places = ["--algorithm", EXAMPLE, "--topology", "path", "--steps", 40, "--json"], addresses(3)

    def run(place):
        own = [
            "--shard",
            f"{place}/3",
            "--name",
            f"p{place}",
            "--listen",
            places[place],
            "--peers",
            places[0],
        ]
        return last_json(command("run", "logistic-exact", *own, *flags))

    real, virtual = (
        together(run, range(3)),
        last_json(command("simulate", "logistic-exact", "--nodes", 3, *flags)),
    )
    for one, other in zip(real, virtual["peers"], strict=True):
        assert one["metrics_before_average"] == pytest.approx(other["metrics_before_average"], rel=1e-10)


@pytest.mark.parametrize("algorithm", ["gossip", "dsgd", "tracking", "push-sum"])
def test_each_algorithm_learns_digits_from_class_shards_in_the_simulator(algorithm):
    report = last_json(command("simulate", "digits", "--algorithm", algorithm, "--steps", 400, "--json"))
    assert min(result["metrics_before_average"]["accuracy"] for result in report["peers"]) >= 0.95
    assert len({result["digest"] for result in report["peers"]}) == 1
