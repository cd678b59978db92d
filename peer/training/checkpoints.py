"""When a peer's state goes to disk, and what it finds there when it starts."""

import hashlib
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from peer.errors import PeerError, UsageError
from peer.protocol.partners import Adoption
from peer.settings import Settings
from peer.tensors.raw import real
from peer.text import first_difference, log
from peer.training.folder import StateFolder, aside_path, frozen_path, user_state_path, write_checkpoint
from peer.training.state import State
from peer.training.trainee import Trainee
from peer.wire.peer_pb2 import Count

WORTH_KEEPING = 60.0  # seconds of training that no other peer has
LARGEST_FROZEN = 1 << 30  # bytes; up to this, frozen weights are stored once, so that an export is whole


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


@dataclass(frozen=True)
class Ending:
    participants: list[str]
    stopped: bool


class Checkpoints:
    def __init__(
        self,
        trainee: Trainee,
        settings: Settings,
        folder: StateFolder | None,
        description: list[str],
        extra_state: Mapping[str, Stateful],
    ) -> None:
        for name, holder in extra_state.items():
            if not (hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")):
                raise UsageError(f"extra_state: '{name}' needs the methods state_dict and load_state_dict")
            if folder is not None:
                State().put(
                    f"extra_state '{name}'", holder.state_dict()
                )  # fail now, not at the first checkpoint
        self.resumed = False
        self.restored: list[str] = []  # of the extra state
        self.ending: Ending | None = None  # of the run in the checkpoint
        self._trainee = trainee
        self._settings = settings
        self._folder = folder
        self._description = description
        self._extra_state = extra_state
        frozen = trainee.manifest.frozen.values()
        kept = 0 < sum(weight.nbytes for weight in frozen) <= LARGEST_FROZEN
        self._frozen = hashlib.sha256("\n".join(description).encode()).hexdigest()[:12] if kept else None
        self._due = time.monotonic() + settings.checkpoint_every
        self._writer: threading.Thread | None = None

    def resume(self, script_step: int) -> None:
        """`script_step` is the step of a checkpoint that the script loaded itself. The further one wins."""
        if isinstance(script_step, bool) or not isinstance(script_step, int) or script_step < 0:
            raise UsageError(f"resumed_at: should be a whole number of steps, not {script_step!r}")
        if self._folder and self._settings.fresh:
            self._folder.set_aside()
        state = self._folder.load() if self._folder else None
        if script_step and (state is None or state.facts["step"] < script_step):
            self._trainee.progress.restart_at(Count(step=script_step, total=script_step))
            self.resumed = True
            return
        if self._folder is None or state is None:
            return
        own, where = state.get("own"), f"the checkpoint in {self._folder.path}"
        advice = "use another state_dir, or `fresh` to set it aside"
        if own["run"] != self._settings.run:
            raise UsageError(f"{where} is of run '{own['run']}', not '{self._settings.run}': {advice}")
        if difference := first_difference(own["manifest"], self._description):
            raise UsageError(
                f"{where} is of another model, with {difference[0]} for {difference[1]}: {advice}"
            )
        self._trainee.restore(state, source="the checkpoint")
        self._trainee.trained_seconds, self._trainee.shared_seconds = (
            own["trained_seconds"],
            own["shared_seconds"],
        )
        self.restored = [name for name in self._extra_state if name in own["extra_state"]]
        for name in self.restored:
            self._extra_state[name].load_state_dict(own["extra_state"][name])
        self.resumed = True
        self.ending = Ending(**own["ending"]) if own["ending"] else None

    def save_if_due(self) -> None:
        """Copy the state now and write it in the background."""
        if self._folder is None or time.monotonic() < self._due or (self._writer and self._writer.is_alive()):
            return
        self._due = time.monotonic() + self._settings.checkpoint_every
        if state := self._capture(None):
            self._writer = threading.Thread(
                target=self._write, args=(self._folder, state), name="peer-checkpoint"
            )
            self._writer.start()

    def save(self, ending: Ending | None) -> None:
        if self._writer:
            self._writer.join()
        if self._folder is not None and (state := self._capture(ending)):
            self._save(self._folder, state)

    def keep_before_adopting(self, adoption: Adoption, seconds_at_stake: float) -> bool:
        """Put work that is about to be replaced on disk. False if it could not be kept."""
        if seconds_at_stake <= WORTH_KEEPING or (state := self._capture(None)) is None:
            return True
        folder = self._folder.path if self._folder else user_state_path()
        path = aside_path(folder, f"step-{int(self._trainee.progress.step)}")
        try:
            write_checkpoint(state, path)
        except PeerError as error:
            log.error("%s; keeping this peer's own weights until they can be saved", error)
            return False
        log.warning("before taking the weights of %s, saved this peer's own as %s", adoption.donor, path)
        return True

    def _capture(self, ending: Ending | None) -> State | None:
        trainee = self._trainee
        if not trainee.readable:
            log.warning("the ranks of a sharded model can save only together, so the last checkpoint stays")
            return None
        if not (trainee.intact and trainee.is_sound()):
            log.warning("the weights are not sound, so the last checkpoint stays")
            return None
        own = {
            "run": self._settings.run,
            "manifest": self._description,
            "trained_seconds": trainee.trained_seconds,
            "shared_seconds": trainee.shared_seconds,
            "ending": vars(ending) if ending else None,
            "extra_state": {name: holder.state_dict() for name, holder in self._extra_state.items()},
        }
        return State.unpack(trainee.capture({"own": own, "frozen": self._frozen}))

    def _save(self, folder: StateFolder, state: State) -> None:
        folder.save(state)
        if self._frozen and not (path := frozen_path(folder.path, self._frozen)).exists():
            frozen = self._trainee.manifest.frozen
            write_checkpoint(
                State({f"model/{name}": _apart(weight) for name, weight in frozen.items()}), path
            )

    def _write(self, folder: StateFolder, state: State) -> None:
        try:
            self._save(folder, state)
        except PeerError as error:
            log.error("%s; training goes on, and the last checkpoint stays", error)


def _apart(weight: Tensor) -> Tensor:
    """On the host, and not sharing its memory with another. Usually that needs no copy."""
    values = real(weight).cpu().contiguous()
    return values if values.untyped_storage().nbytes() == values.nbytes else values.clone()
