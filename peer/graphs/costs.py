"""Traffic and time, on links that all have one latency and peers that all have one bandwidth."""

import math
from dataclasses import dataclass

import numpy as np

from peer.graphs.mixing import Mixing


@dataclass(frozen=True)
class Network:
    latency: float  # seconds, one way
    bandwidth: float  # bytes a second that a peer can send, and receive


@dataclass(frozen=True)
class Cost:
    models: float  # sent by the average peer
    seconds: float


def gossip_cost(mixing: Mixing, rounds: int, model_bytes: float, network: Network) -> Cost:
    """Of the first `rounds` rounds, each of which lasts as long as its busiest peer needs."""
    models = seconds = 0.0
    for j, matrix in enumerate(mixing.matrices):
        sends = matrix != 0
        np.fill_diagonal(sends, False)
        sent, received = sends.sum(axis=0), sends.sum(axis=1)
        if busiest := int(max(sent.max(), received.max())):
            times = len(range(j, rounds, mixing.tau))
            models += times * int(sent.sum())
            seconds += times * (network.latency + busiest * model_bytes / network.bandwidth)
    return Cost(models / mixing.size, seconds)


def all_reduce_cost(n: int, model_bytes: float, network: Network) -> Cost:
    """Of an ideal all-reduce: a ring's traffic in the 2 log2(n) hops of halving and doubling."""
    models = 2 * (n - 1) / n
    return Cost(
        models, 2 * math.ceil(math.log2(n)) * network.latency + models * model_bytes / network.bandwidth
    )
