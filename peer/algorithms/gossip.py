"""Gossip with error feedback. In one exchange of a fragment, with a reference r that both ends hold:

    q_i = encode(x_i - r)      q_j = encode(x_j - r)
    x_i += w (q_j - q_i)       x_j -= w (q_j - q_i)
    r   += (q_i + q_j) / 2

What the codec drops stays in x - r and goes out next time. Both ends derive w, the fate of the exchange
and the next fragment from the two messages alone.
"""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from zlib import crc32

import torch
from torch import Tensor

from peer import limits
from peer.algorithms.pacing import LARGEST_FRAGMENT, LOSSLESS_UP_TO, Pacer, Policy, Ratio
from peer.algorithms.progress import Progress
from peer.protocol.edge import Message, Settled
from peer.protocol.lineage import absurd, far_apart
from peer.tensors.codecs import BLOCK, CODECS
from peer.tensors.devices import HOST, pieces
from peer.tensors.exchanging import Exchange, Fragment
from peer.tensors.fusing import fuser_for
from peer.tensors.heading import Heading
from peer.tensors.raw import from_bytes, peak, to_bytes
from peer.tensors.reference import Reference
from peer.tensors.replica import Replica
from peer.wire.peer_pb2 import Half

SEEDING_CODEC = "int8"  # the coarsest that may send whole weights, as it must against a reference of zeros
PARTIAL_CODECS = ("int1", "topk")
CHECK_EVERY = 8  # exchanges between two comparisons of the references, on average
PLACE_EVERY = 16  # exchanges between two looks at the device's memory
FULL_SIZE_AFTER = 2  # steps; by then the trainer has its moments and has held its activations beside them
KEEP_START = 5  # steps; by then the first edges are open
PRECISION = list(CODECS)


@dataclass(frozen=True)
class Start:
    values: Tensor
    check: int  # never 0, which stands for none


class Gossip:
    """What one peer's edges share."""

    def __init__(
        self,
        replica: Replica,
        heading: Heading,
        progress: Progress,
        policy: Policy,
        work_clock: Callable[[], float],
    ) -> None:
        self.replica = replica
        self.heading = heading
        self.progress = progress
        self.policy = policy
        self.work_clock = work_clock
        self.fuser = fuser_for(replica.device)
        self.hurried = False
        self.starved = False  # an edge is waiting for the trainer to earn a turn
        self.answered = threading.Event()
        self.answered_at_step = 0
        self.on_mixed: Callable[[str, float], None] = lambda name, disagreement: None
        self.sound_peak = 0.0  # the largest weight when they were last known to be sound
        self.edges: set[GossipEdge] = set()  # two threads change it, so iterate over a copy
        self.last_share = 1.0  # of the model, in the latest fragment
        self.link_rate = 0.0  # bytes a second on the best edge; it outlasts the edges
        self.start: Start | None = None
        self.period = Ratio(0.95)  # steps between two exchanges of one weight, over all edges
        self._mixed_at_step = 0
        self._steps_spent = 0.0
        self._claimed = self._paid_for = 0  # turns, and the halves that have used them

    def note_start(self) -> None:
        """Keep the run's first weights: an edge whose ends both have them needs no seeding."""
        size, policy = self.replica.size, self.policy
        lossless = policy.codec == "none" or (policy.codec == "auto" and size <= LOSSLESS_UP_TO)
        if self.start is None and not (self.progress.total or lossless or math.isinf(policy.local_steps)):
            values = torch.empty(size, dtype=torch.float32, device=HOST)
            for low, high in pieces(0, size, self.replica.device):
                values[low:high] = self.replica.read(low, high)
            self.start = Start(values, 1 + crc32(to_bytes(values)))

    def stepped(self) -> None:
        if self.progress.own_steps > KEEP_START:
            self.start = None

    def open(self, name: str, seed: bytes, round_trip: Callable[[], float]) -> "GossipEdge":
        edge = GossipEdge(self, name, seed, Pacer(self.policy, self.replica.size, round_trip))
        self.edges.add(edge)
        return edge

    def note_mixed(self, weights: int) -> None:
        steps, share = self.progress.own_steps, weights / self.replica.size
        # One long silence says nothing of the pace that follows it.
        self.period.add(min(steps - self._mixed_at_step, 2 + 4 * share * self.period.value), share)
        self._mixed_at_step = steps

    def has_turn(self) -> bool:
        return self.progress.own_steps - self._steps_spent >= self._steps_per_turn()

    def claim_turn(self) -> bool:
        granted = self.hurried or self.has_turn()
        if granted:
            self._pay()
            self._claimed += 1
        self.hurried, self.starved = False, not granted
        return granted

    def count_half(self, void: bool) -> None:
        """An exchange costs each end one turn, whichever of them began it."""
        if self._paid_for < self._claimed:
            self._paid_for += 1
        elif not void:
            self._pay()

    def _pay(self) -> None:
        steps, slack = self.progress.own_steps, 2 * self.policy.local_steps
        self._steps_spent = min(max(self._steps_spent, steps - slack) + self._steps_per_turn(), steps + slack)

    def _steps_per_turn(self) -> float:
        return self.policy.local_steps * self.last_share


class GossipEdge:
    def __init__(self, gossip: Gossip, name: str, seed: bytes, pacer: Pacer) -> None:
        self.in_flight: Fragment | None = None
        self.their_peak = gossip.sound_peak
        self._gossip = gossip
        self._replica = gossip.replica
        self._name = name
        self._seed = seed
        self._pacer = pacer
        self._fragment: Fragment | None = None  # the first exchange only agrees on one
        self._cursor = crc32(seed) % (self._replica.size // BLOCK) * BLOCK  # edges take turns on the model
        self._reference: Reference | None = None
        self._start = gossip.start
        self._unseeded = self._replica.size
        self._uses_reference = False
        self._released = False
        self._read_at_step = 0
        self._flight_steps = 0
        self._flight = Ratio(0.9)
        self._cost = 0.0

    @property
    def rate(self) -> float:
        return self._pacer.rate

    def observe(self, size: int, seconds: float) -> None:
        self._pacer.crossed(size, seconds)
        if size:
            self._gossip.link_rate = max(edge.rate for edge in {self, *self._gossip.edges.copy()})

    def release(self) -> None:
        self._reference, self._start, self._released, self.in_flight = None, None, True, None
        self._gossip.edges.discard(self)

    def compose(self, number: int, void: bool) -> Message:
        gossip, fragment = self._gossip, self._fragment
        gossip.count_half(void or fragment is None)
        edges = max(len(gossip.edges), 1)
        codec, size = self._pacer.wish(gossip.progress.speed, edges)
        half = Half(
            void=True,
            count=gossip.progress.count(),
            speed=gossip.progress.speed,
            peak=gossip.sound_peak,
            next_codec=codec,
            next_size=size,
        )
        if fragment is None and self._start:
            half.reference_check = self._start.check
        if void or fragment is None or self._released:
            return half, b""
        lane = self._replica.lane
        if self._reference and number % PLACE_EVERY == 2 and gossip.progress.own_steps >= FULL_SIZE_AFTER:
            lane.run(self._reference.find_place, gossip.work_clock)
        payload, self._cost = lane.run(lambda: self._encode(fragment, number, half), gossip.work_clock)
        if absurd(half.peak, self.their_peak):
            return half, b""
        half.void, half.rest = False, self._pacer.rest(edges)
        others = [other for edge in gossip.edges.copy() if (other := edge.in_flight)]
        half.open_exchanges = len(others)
        half.damping = self._damping(fragment, others)
        self.in_flight, self._read_at_step = fragment, gossip.progress.own_steps
        return half, payload

    def settle(self, mine: Message, theirs: Message) -> Settled:
        gossip, fragment, (own, other) = self._gossip, self._fragment, (mine[0], theirs[0])
        self.in_flight, self.their_peak = None, other.peak
        if fragment is not None:
            gossip.answered_at_step = gossip.progress.own_steps
            gossip.answered.set()
        if not _well_formed(other):
            return Settled.REJECTED
        if absurd(own.peak, other.peak) or absurd(other.peak, own.peak) or far_apart(own, other):
            return Settled.UNFIT
        if fragment is None:
            start, self._start = self._start, None
            if own.reference_check and own.reference_check == other.reference_check:
                self._unseeded, self._uses_reference = 0, True
                self._make_reference(start.values if start else None)
        if fragment is None or own.void or other.void:
            self._plan(own, other)
            return Settled.VOID
        if own.reference_check != other.reference_check:
            return Settled.UNFIT
        disagreement, cost = self._replica.lane.run(
            lambda: self._mix(fragment, mine, theirs), gossip.work_clock
        )
        if disagreement is None:
            return Settled.REJECTED
        gossip.progress.mix(own.count, other.count, 0.5 / (1 + max(own.open_exchanges, other.open_exchanges)))
        self._pacer.worked(len(fragment), 2 * len(mine[1]), self._cost + cost)
        self._flight_steps = gossip.progress.own_steps - self._read_at_step
        self._flight.add(self._flight_steps, 1)
        gossip.note_mixed(len(fragment))
        self._cursor = fragment.stop % self._replica.size
        self._unseeded -= len(fragment) if self._uses_reference else 0
        self._plan(own, other)
        gossip.sound_peak = max(gossip.sound_peak, own.peak)
        gossip.on_mixed(self._name, disagreement)
        return Settled.MIXED

    def _encode(self, fragment: Fragment, number: int, half: Half) -> bytes:
        """Our payload. What is learned of the weights on the way goes into `half`."""
        start, stop = self._statistics_range(fragment)
        statistics = self._replica.read(start, stop) if start < stop else None
        exchange = self._exchange(fragment, number)
        lead = self._lead(fragment)
        largest, parts = exchange.offer(lambda x, low: self._gossip.heading.carry(x, low, lead))
        half.peak = max(half.peak, largest)
        if statistics is not None:
            half.peak = half.peak if math.isfinite(peak(statistics)) else math.inf
            parts.append(to_bytes(statistics))
        if crc32(self._exchange_seed(number)) % CHECK_EVERY == 0:
            half.reference_check = exchange.reference_check() or 0
        return b"".join(parts)

    def _mix(self, fragment: Fragment, mine: Message, theirs: Message) -> float | None:
        """Apply an exchange and return the ends' RMS difference; None if their message is unfit."""
        replica, own, other = self._replica, memoryview(mine[1]), memoryview(theirs[1])
        if len(other) != len(own):
            return None
        split = CODECS[fragment.codec].size(len(fragment), replica.dtype)
        difference = self._exchange(fragment, mine[0].number).mix(own[:split], other[:split])
        largest = max(mine[0].peak, theirs[0].peak, self._gossip.sound_peak)
        # No value exceeds the norm, so the search for the largest is seldom needed.
        if absurd(difference.norm, largest) and absurd(difference.peak(), largest):
            return None
        corrections = difference.pieces
        if split < len(own):
            s_i, s_j = (from_bytes(data[split:], replica.dtype, replica.device) for data in (own, other))
            if not math.isfinite(peak(drift := s_j - s_i)):
                return None
            corrections.append((self._statistics_range(fragment)[0], drift))
        w = 0.5 / max(mine[0].damping, theirs[0].damping)
        with replica.lock:  # a snapshot has all of an exchange or none
            while corrections:  # each piece's memory serves for the next
                replica.correct(*corrections.pop(), w)
        return difference.norm / math.sqrt(len(fragment))

    def _plan(self, own: Half, other: Half) -> None:
        """Settle on the next fragment: the smaller and coarser of the two wishes."""
        replica = self._replica
        codec = max(own.next_codec, other.next_codec, key=PRECISION.index)
        size = min(own.next_size, other.next_size, LARGEST_FRAGMENT)
        self._uses_reference = self._uses_reference or not CODECS[codec].lossless
        if self._unseeded > 0 and PRECISION.index(codec) > PRECISION.index(SEEDING_CODEC):
            size = (
                size
                * CODECS[codec].size(BLOCK, replica.dtype)
                // CODECS[SEEDING_CODEC].size(BLOCK, replica.dtype)
            )
            codec = SEEDING_CODEC
        # Buffers ride along in proportion, and the whole must fit one payload.
        room = limits.PAYLOAD_BYTES // 16 * replica.size // (replica.size + replica.statistics_size)
        size = max(min(size, room) // BLOCK, 1) * BLOCK
        left = replica.size - self._cursor
        self._fragment = Fragment(self._cursor, self._cursor + (left if left < 1.5 * size else size), codec)
        self._gossip.last_share = len(self._fragment) / replica.size

    def _lead(self, fragment: Fragment) -> float:
        """The steps until the middle of the time for which this fragment's correction will stand."""
        gossip = self._gossip
        if gossip.progress.paused:
            return 0.0
        return 1 + self._flight.value + gossip.period.value / 2 / _reach(fragment)

    def _damping(self, fragment: Fragment, others: list[Fragment]) -> float:
        """By how much to shrink a correction that will share its fragment with others, or land late."""
        shared = (min(other.stop, fragment.stop) - max(other.start, fragment.start) for other in others)
        overlapping = sum(max(count, 0) for count in shared) / len(fragment)
        overlapping *= _reach(fragment)
        period = (self._gossip.progress.own_steps - self._read_at_step) * self._replica.size / len(fragment)
        lateness = self._flight_steps / period if self._flight_steps > 2 and period > 0 else 0.0
        return 1.0 + overlapping + min(lateness, 1.0)

    def _statistics_range(self, fragment: Fragment) -> tuple[int, int]:
        size, extra = self._replica.size, self._replica.statistics_size
        return size + fragment.start * extra // size, size + fragment.stop * extra // size

    def _exchange(self, fragment: Fragment, number: int) -> Exchange:
        gossip, replica = self._gossip, self._replica
        if self._reference is None and self._uses_reference:
            self._make_reference(None)
        fuser = gossip.fuser if gossip.progress.own_steps >= FULL_SIZE_AFTER else None
        return Exchange(replica, fragment, self._reference, self._exchange_seed(number), fuser)

    def _make_reference(self, values: Tensor | None) -> None:
        if not self._released:
            self._reference = Reference(self._replica.size, self._replica.device, self._replica.room, values)

    def _exchange_seed(self, number: int) -> bytes:
        return self._seed + number.to_bytes(8, "big")


def _reach(fragment: Fragment) -> float:
    """Roughly the share of a difference that one exchange carries."""
    return 0.5 if fragment.codec in PARTIAL_CODECS else 1.0


def _well_formed(half: Half) -> bool:
    numbers = (half.count.step, half.count.total, half.speed, half.rest, half.damping)
    return half.next_codec in CODECS and all(0 <= number < 1e18 for number in numbers)
