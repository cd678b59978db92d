"""What the member table says about the run. Kept ready, so that a training step need not work it out."""

from peer.protocol.mesh import Mesh
from peer.protocol.ports import Service
from peer.wire.peer_pb2 import DONE, JOINING, Count


class Census(Service):
    def __init__(self, mesh: Mesh) -> None:
        self.kin = 1  # members that hold our model, this one included
        self.share = 1.0  # our weight over their mean weight
        self.reached = Count()  # the furthest point at which one of them has ended
        self.stopped = False
        self.under_way = False  # someone has begun to train
        self.kin_under_way = False
        self.one_origin = True  # among all members
        self.one_training_origin = True  # leaving out those that are still joining
        self.joining: list[str] = []
        self.busy: list[str] = []  # other members that are not done
        self._mesh = mesh
        mesh.add(self)

    def view_changed(self) -> None:
        me, members = self._mesh.membership.me, self._mesh.membership.members.values()
        kin = [record for record in members if record.origin == me.origin] or [me]
        started = [record for record in members if record.role != JOINING]
        self.kin = len(kin)
        self.share = me.weight * len(kin) / sum(record.weight for record in kin)
        self.reached = Count(
            step=max(record.reached.step for record in kin), total=max(record.reached.total for record in kin)
        )
        self.stopped = self.stopped or any(record.stopped for record in members)
        self.under_way = bool(started)
        self.kin_under_way = any(record.origin == me.origin for record in started)
        self.one_origin = len(kin) == len(members)
        self.one_training_origin = all(record.origin == me.origin for record in started)
        self.joining = [record.name for record in members if record.role == JOINING]
        self.busy = [record.name for record in members if record.role != DONE and record.id != me.id]
