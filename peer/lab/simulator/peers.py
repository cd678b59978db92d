"""A virtual peer: the daemon's protocol stack, on a machine of the virtual network."""

from collections.abc import Iterable
from functools import partial

from peer.lab.simulator.wires import Machine, Network
from peer.lab.simulator.world import VirtualHost
from peer.protocol.stack import Stack
from peer.tensors.averaging import combine
from peer.wire.peer_pb2 import Pulse, Record


class VirtualPeer:
    def __init__(self, network: Network, name: str, behind_nat: bool = False, work_time: float = 0.0) -> None:
        self.name = name
        self.host = VirtualHost(network.world, work_time)
        self.machine = network.machines[name] = Machine(name, self.host, behind_nat=behind_nat)
        self._network = network

    def start(self, me: Record, hints: Iterable[str]) -> Stack:
        me.id, me.name, me.weight = self.host.random.getrandbits(64), self.name, me.weight or 1.0
        self.stack = Stack(self.host, me, partial(self._network.dial, self.machine), combine, Pulse)
        self.machine.mesh = self.stack.mesh
        self.stack.membership.publish(addresses=[self.name])
        self.stack.dialler.set_hints(hints)
        return self.stack

    @property
    def members(self) -> list[str]:
        return sorted(record.name for record in self.stack.membership.members.values())

    def kill(self, silently: bool = False) -> None:
        """`silently` is a power cut: no connection is reset."""
        self.host.alive = False
        for end in [] if silently else list(self.machine.ends):
            end.reset()
