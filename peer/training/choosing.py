"""From the settings to an algorithm and its graph, or to the reason why they cannot work."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from peer.algorithms import diloco
from peer.algorithms.base import Algorithm
from peer.algorithms.decoupled_momentum import DecoupledMomentum
from peer.algorithms.pacing import Policy
from peer.errors import UsageError
from peer.layout import Layout
from peer.loading import load
from peer.settings import Settings
from peer.tensors.averaging import CODED

ALGORITHMS = {
    "gossip": "peer.algorithms.gossip:Gossip",
    "dsgd": "peer.algorithms.dsgd:Dsgd",
    "tracking": "peer.algorithms.tracking:Tracking",
    "push-sum": "peer.algorithms.push_sum:PushSum",
    "diloco": "peer.algorithms.diloco:Diloco",
    "decoupled-momentum": "peer.algorithms.decoupled_momentum:DecoupledMomentum",
}
SEQUENCE = ("sequence", "tau", "epsilon", "mixing_weights")
STREAMING = ("fragments", "overlap", "grace")
WHOLE_WEIGHT_CODECS = ("bf16", "int8")  # fewer bits are too coarse without a reference
# Gossip's edges still judge each neighbour's lineage, but never get a turn to exchange.
LINEAGE_ONLY = Policy(local_steps=math.inf)


@dataclass(frozen=True)
class Choice:
    algorithm: Callable[[], Algorithm] | None  # none for gossip
    layout: Layout
    policy: Policy
    kind: str  # with the settings that must be equal on all peers
    codec: str = "none"  # of rounds with the neighbours

    @property
    def description(self) -> str:
        """Equal on peers that can train together."""
        return f"{self.kind} {self.layout.describe()}".strip()


def choose(settings: Settings) -> Choice:
    if settings.algorithm == "diloco":
        return _diloco(settings)
    _refuse(settings, ("outer_lr", "outer_momentum", *STREAMING), "only diloco does")
    if settings.algorithm == "gossip":
        _refuse(settings, SEQUENCE, "dsgd and tracking do")
        policy = Policy(settings.codec, settings.local_steps or 1, settings.max_bandwidth)
        return Choice(None, Layout(settings), policy, "gossip")
    if settings.algorithm in ("tracking", "decoupled-momentum") and settings.local_steps not in (None, 1):
        raise UsageError(f"local_steps: {settings.algorithm} mixes at every step; dsgd and diloco do not")
    if settings.algorithm == "decoupled-momentum":
        _refuse(settings, SEQUENCE, "its rounds take in all peers")
        _codec(settings, ())
        return Choice(DecoupledMomentum, Layout(settings), LINEAGE_ONLY, settings.algorithm)
    kind = load(settings.algorithm, "algorithm", ALGORITHMS)
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise UsageError(f"algorithm: {settings.algorithm} is not a subclass of peer.Algorithm")
    local_steps = settings.local_steps or 1
    name = f"{settings.algorithm.rpartition(':')[2]} local_steps={local_steps}"
    return _lockstep(settings, partial(kind, local_steps), name, kind.directed)


def _lockstep(settings: Settings, make: Callable[[], Algorithm], name: str, directed: bool) -> Choice:
    codec = _codec(settings, () if directed else WHOLE_WEIGHT_CODECS)
    name += "" if codec == "none" else f" codec={codec}"
    return Choice(make, Layout(settings, directed, training=True), LINEAGE_ONLY, name, codec)


def _diloco(settings: Settings) -> Choice:
    steps, lr = settings.local_steps or diloco.LOCAL_STEPS, settings.outer_lr or 1.0
    beta = diloco.safe_momentum(steps) if settings.outer_momentum is None else settings.outer_momentum
    name = f"diloco local_steps={steps} outer_lr={lr:g} outer_momentum={beta:g}"
    if settings.topology != "auto":
        _refuse(settings, STREAMING, "they need the exact mean, which is topology=auto")
        return _lockstep(settings, partial(diloco.NeighbourDiloco, steps, lr, beta), name, directed=False)
    _refuse(settings, SEQUENCE, "give it a topology, or it takes the exact mean")
    _codec(settings, CODED)
    fragments, overlap = settings.fragments or 1, settings.overlap or 0
    if fragments > steps:
        raise UsageError(f"fragments: {fragments} is more than local_steps, which is {steps}")
    if overlap > steps // fragments:
        raise UsageError(
            f"overlap: {overlap} is more than the {steps // fragments} steps between two fragments' rounds"
        )
    make = partial(diloco.Diloco, steps, lr, beta, settings.codec, fragments, overlap, settings.grace)
    name += f" fragments={fragments} codec={settings.codec}" + (" asynchronous" if settings.grace else "")
    return Choice(make, Layout(settings), LINEAGE_ONLY, name)


def _refuse(settings: Settings, names: Sequence[str], why: str) -> None:
    for name in names:
        if getattr(settings, name) != Settings.model_fields[name].default:
            raise UsageError(f"{settings.algorithm} takes no {name} here: {why}")


def _codec(settings: Settings, lossy: Sequence[str]) -> str:
    if settings.codec not in ("auto", "none", *lossy):
        takes = f"takes none, {', '.join(lossy)}" if lossy else "is lossless"
        raise UsageError(f"codec: {settings.algorithm} {takes}; gossip takes {settings.codec}")
    return "none" if settings.codec == "auto" else settings.codec
