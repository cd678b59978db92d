"""From the settings to an algorithm and its graph, or to the reason why they cannot work."""

import math
from dataclasses import dataclass

from peer.algorithms.base import Algorithm
from peer.algorithms.pacing import Policy
from peer.errors import UsageError
from peer.layout import Layout
from peer.loading import load
from peer.settings import Settings

ALGORITHMS = {
    "gossip": "peer.algorithms.gossip:Gossip",
    "dsgd": "peer.algorithms.dsgd:Dsgd",
    "tracking": "peer.algorithms.tracking:Tracking",
    "push-sum": "peer.algorithms.push_sum:PushSum",
}


@dataclass(frozen=True)
class Choice:
    lockstep: type[Algorithm] | None  # none for gossip
    layout: Layout
    policy: Policy
    description: str  # equal on peers that can train together


def choose(settings: Settings) -> Choice:
    local_steps = settings.local_steps or 1
    if settings.algorithm == "gossip":
        if (
            settings.sequence
            or settings.tau
            or settings.epsilon is not None
            or settings.mixing_weights != "metropolis"
        ):
            raise UsageError("gossip takes no sequence, tau, epsilon or mixing_weights; dsgd and tracking do")
        layout, policy = Layout(settings), Policy(settings.codec, local_steps, settings.max_bandwidth)
        return Choice(None, layout, policy, f"gossip {layout.describe()}".strip())
    kind = load(settings.algorithm, "algorithm", ALGORITHMS)
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise UsageError(f"algorithm: {settings.algorithm} is not a subclass of peer.Algorithm")
    if settings.codec not in ("auto", "none"):
        raise UsageError(f"codec: {settings.algorithm} is lossless, and only gossip takes {settings.codec}")
    if settings.algorithm == "tracking" and local_steps != 1:
        raise UsageError("local_steps: tracking mixes at every step; dsgd takes local steps")
    layout = Layout(settings, kind.directed, training=True)
    name = settings.algorithm.rpartition(":")[2]
    # Gossip's edges still judge each neighbour's lineage, but never get a turn to exchange.
    return Choice(
        kind,
        layout,
        Policy(local_steps=math.inf),
        f"{name} local_steps={local_steps} {layout.describe()}".strip(),
    )
