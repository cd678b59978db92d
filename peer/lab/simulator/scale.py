"""python -m peer.lab.simulator.scale N...: how large swarms form, and what they send when idle."""

import gc
import sys
from dataclasses import dataclass
from functools import partial

from peer.lab.simulator.ledger import Violation
from peer.lab.simulator.peers import VirtualPeer
from peer.lab.simulator.wires import Network
from peer.lab.simulator.world import World
from peer.wire.peer_pb2 import TRAINING, Record

STARTING_SECONDS = 0.5
IDLE_SECONDS = 4.0
QUIET_SECONDS = 2.0


@dataclass(frozen=True)
class IdleSwarm:
    peers: int
    formed_after: float
    most_neighbours: int
    most_links: int
    bytes_a_peer_second: float
    bytes_a_link_second: float


def measure_idle_swarm(count: int, seed: int = 0) -> IdleSwarm:
    """Each peer starts knowing one address, and ten peers know the same one."""
    world = World(seed)
    network = Network(world, latency=0.01)
    peers = [VirtualPeer(network, f"p{index:05}") for index in range(count)]
    for index, peer in enumerate(peers):
        hints = [peers[index // 10].name] if index else []
        world.at(world.random.uniform(0, STARTING_SECONDS), partial(peer.start, Record(role=TRAINING), hints))
    world.run(STARTING_SECONDS)
    memberships = [peer.stack.membership for peer in peers]
    if not world.run_until(lambda: all(len(view.members) == count for view in memberships), 120):
        raise Violation("the peers did not form one swarm")
    formed_after = world.now

    def at_rest() -> bool:
        overlays = [(peer.stack.overlay, peer.stack.mesh.links) for peer in peers]
        tidy = all(not overlay.missing and overlay.neighbours == links.keys() for overlay, links in overlays)
        return tidy and len({view.digest for view in memberships}) == 1

    if not world.run_until(at_rest, 120):
        raise Violation("the member table never came to rest")
    world.run(QUIET_SECONDS)
    before = sum(peer.machine.bytes_sent for peer in peers)
    world.run(IDLE_SECONDS)
    rate = (sum(peer.machine.bytes_sent for peer in peers) - before) / IDLE_SECONDS
    links = [len(peer.stack.mesh.links) for peer in peers]
    most_neighbours = max(len(peer.stack.overlay.neighbours) for peer in peers)
    return IdleSwarm(count, formed_after, most_neighbours, max(links), rate / count, rate / sum(links))


if __name__ == "__main__":
    gc.disable()  # a million records make each collection slow, and there is little garbage
    for argument in sys.argv[1:]:
        print(measure_idle_swarm(int(argument)), flush=True)
