"""The protocol's services, put together. A daemon and a simulated peer run the same stack."""

from collections.abc import Callable

from peer.protocol.dialling import Dial, Dialler
from peer.protocol.heartbeats import Heartbeats
from peer.protocol.mesh import Mesh
from peer.protocol.overlay import Overlay
from peer.protocol.ports import Host
from peer.protocol.reduction import Combine
from peer.protocol.rounds import Rounds
from peer.wire.peer_pb2 import Pulse, Record


class Stack:
    def __init__(
        self, host: Host, me: Record, dial: Dial, combine: Combine, own_pulse: Callable[[], Pulse]
    ) -> None:
        self.mesh = Mesh(host, me)
        self.membership = self.mesh.membership
        self.overlay = Overlay(self.mesh)
        self.heartbeats = Heartbeats(self.mesh, own_pulse)
        self.rounds = Rounds(self.mesh, self.overlay, combine)
        self.dialler = Dialler(self.mesh, self.overlay, dial)
