"""Three peers with 100 times different amounts of data, through the public API alone."""

import math
import time

import pytest
import torch
from support import addresses
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import peer

SAMPLES = (40, 400, 4000)
VALIDATION = (100, 200, 300)
CLASSES_EACH, FEATURES, BATCH = 2, 12, 16
EPOCH = math.ceil(sum(SAMPLES) / (len(SAMPLES) * BATCH))  # steps in which the run draws as much as it has
MOST_EPOCHS, PATIENCE, SMALLEST_GAIN = 200, 2, 0.01
LR, DECAY = 0.15, 0.95


def data_set(owner, count, seed):
    """Classes that only `owner` has, as clouds round the axes."""
    labels = CLASSES_EACH * owner + torch.arange(count) % CLASSES_EACH
    noise = torch.randn(count, FEATURES, generator=torch.Generator().manual_seed(10 * seed + owner))
    return 6 * nn.functional.one_hot(labels, FEATURES) + noise, labels


def train(pipe, owner, places, weight):
    torch.manual_seed(owner)
    model = nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, CLASSES_EACH * len(SAMPLES)))
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, DECAY)
    loader = DataLoader(TensorDataset(*data_set(owner, SAMPLES[owner], 0)), BATCH, shuffle=True)
    inputs, labels = data_set(owner, VALIDATION[owner], 1)
    epochs, rates, best, stale = [], {}, math.inf, 0
    with peer.join(
        model,
        optimizer,
        run="unequal",
        scheduler=scheduler,
        scheduler_every=EPOCH,
        steps=MOST_EPOCHS * EPOCH,
        weight=weight,
        name=f"p{owner}",
        listen=places[owner],
        peers=places,
        min_peers=len(places),
        max_local_steps=20,
    ) as swarm:
        for x, y in swarm.batches(loader):
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()
            optimizer.step()
            time.sleep(0.001)
            rates[scheduler.last_epoch] = optimizer.param_groups[0]["lr"]
            if swarm.every(EPOCH):
                with swarm.synced(), torch.no_grad():
                    own, digest = float(cross_entropy(model(inputs), labels)), swarm.digest()
                    pooled = swarm.average(own, weight=len(labels))
                epochs.append({"own": own, "all": (float(pooled), pooled.participants, digest)})
                best, stale = (pooled, 0) if pooled < best - SMALLEST_GAIN else (best, stale + 1)
                if stale == PATIENCE and owner == 0:  # one peer's word ends the run for all
                    swarm.stop()
    tests = [data_set(other, 500, 2) for other in range(len(SAMPLES))]
    accuracies = [float((model(x).argmax(1) == y).float().mean()) for x, y in tests]
    ending = (swarm.digest(), swarm.participants)
    pipe.send({"epochs": epochs, "rates": rates, "step": swarm.step, "end": ending, "accuracies": accuracies})


@pytest.mark.parametrize("weights", [(1, 1, 1), SAMPLES], ids=["equal weights", "weighted by data"])
def test_unequal_peers_end_with_one_model_that_knows_all_three_data_sets(spawn, weights):
    places = addresses(len(SAMPLES))
    processes = [spawn(train, owner, places, weight) for owner, weight in enumerate(weights)]
    results = [process.receive() for process in processes]

    everyone = ["p0", "p1", "p2"]
    assert [result["end"] for result in results] == [(results[0]["end"][0], everyone)] * 3
    assert min(results[0]["accuracies"]) > 0.9
    assert len(results[0]["epochs"]) > PATIENCE
    for same_epoch in zip(*(result["epochs"] for result in results), strict=False):
        pooled, participants, _ = same_epoch[0]["all"]
        assert [epoch["all"] for epoch in same_epoch] == [same_epoch[0]["all"]] * 3
        assert participants == everyone
        losses = [epoch["own"] * count for epoch, count in zip(same_epoch, VALIDATION, strict=True)]
        assert pooled == pytest.approx(sum(losses) / sum(VALIDATION))
    for result in results:
        assert result["step"] < MOST_EPOCHS * EPOCH / 2
        # The smallest peer has been through its own data 30 times an epoch; the schedule counts the run's.
        assert abs(max(result["rates"]) - len(results[0]["epochs"])) <= 1
        assert result["rates"] == pytest.approx({epoch: LR * DECAY**epoch for epoch in result["rates"]})
