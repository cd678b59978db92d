"""The simulator's quick batch, and a planted bug for each of its checks."""

import logging

import pytest

from peer.algorithms import gossip
from peer.lab.simulator.__main__ import run_seed
from peer.lab.simulator.ledger import Violation
from peer.lab.simulator.scale import measure_idle_swarm
from peer.protocol import dialling, edge, partners, reduction, rounds
from peer.tensors import replica


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, "peer")


def test_a_batch_of_fault_schedules_breaks_no_invariant():
    tallies = [run_seed(seed) for seed in [*range(100), 411, 6525, 7003]]
    assert (
        min(sum(getattr(tally, name) for tally in tallies) for name in ("faults", "exchanges", "averages"))
        > 500
    )


def test_a_seed_replays_exactly():
    assert run_seed(7) == run_seed(7) != run_seed(8)


def test_idle_traffic_and_neighbours_do_not_grow_with_the_swarm():
    small, large = measure_idle_swarm(16), measure_idle_swarm(80)
    assert small.most_neighbours == large.most_neighbours == 4
    # A heartbeat has at most 8 pulses, and the small swarm saves the one or two that are known already.
    assert large.bytes_a_link_second <= 8 / 6.5 * small.bytes_a_link_second


def wrap(monkeypatch, owner, name, replacement):
    original = getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda *arguments, **keywords: replacement(original, *arguments, **keywords)
    )


def never_resend(monkeypatch):
    wrap(
        monkeypatch,
        partners.Partners,
        "link_down",
        lambda _, self, link: [
            self._discard(open_edge)
            for open_edge in list(self._edges.values())
            if open_edge.remote == link.remote
        ],
    )


def apply_repeats(monkeypatch):
    def receive(original, self, half, payload):
        if half.number < self._number and half.number in self._sent:
            self.mixer.settle(self._sent[half.number][0], (half, payload))
        original(self, half, payload)

    wrap(monkeypatch, edge.Edge, "receive", receive)


def damp_one_end_only(monkeypatch):
    def mix(original, self, fragment, mine, theirs):
        theirs[0].damping = mine[0].damping
        return original(self, fragment, mine, theirs)

    wrap(monkeypatch, gossip.GossipEdge, "_mix", mix)


def land_twice(monkeypatch):
    wrap(monkeypatch, replica.Replica, "_land", lambda land, *arguments: [land(*arguments) for _ in range(2)])


def trust_any_update(monkeypatch):
    monkeypatch.setattr(gossip, "absurd", lambda peak, beside: False)


def forget_a_weight(monkeypatch):
    wrap(
        monkeypatch,
        reduction.Reduction,
        "_total",
        lambda original, self, index, source, parts, final: original(
            self, index, source, parts[:1] if self.attempt.number else parts, final
        ),
    )


def ignore_finished_neighbours(monkeypatch):
    monkeypatch.setattr(rounds.Rounds, "_endings", lambda self: [])


def never_redial(monkeypatch):
    monkeypatch.setattr(dialling.Dialler, "_retry_delay", lambda *_: 1e9)


def never_yield(monkeypatch):
    monkeypatch.setattr(partners, "loses", lambda *_: False)


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (never_resend, "stays half applied"),
        (apply_repeats, "twice"),
        (damp_one_end_only, "not opposite"),
        (land_twice, "not the sum of their changes"),
        (trust_any_update, "had blown up"),
        (forget_a_weight, "not the mean of its participants"),
        (ignore_finished_neighbours, "different averages"),
        (never_redial, "no one membership"),
        (never_yield, "no one lineage"),
    ],
)
def test_each_check_catches_a_planted_bug(monkeypatch, plant, complaint):
    plant(monkeypatch)
    with pytest.raises(Violation, match=f"{complaint}.*replay with"):
        for seed in range(300):
            try:
                run_seed(seed)
            except Violation as violation:
                if complaint in str(violation):
                    raise
