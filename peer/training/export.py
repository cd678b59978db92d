"""A model under its `state_dict` names, from a live peer or from what a peer has stored."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from peer.errors import PeerError, UsageError
from peer.training.folder import frozen_path, newest_checkpoint, read_checkpoint, write_tensors
from peer.training.state import MALFORMED, State


@dataclass(frozen=True)
class Model:
    tensors: dict[str, Tensor]
    step: int
    missing: list[str]  # frozen weights that were too large to be stored

    @staticmethod
    def of(states: Iterable[State]) -> "Model":
        """The first state has the facts, and any others have frozen weights."""
        first, *others = states
        try:
            stored = {key: value for state in (first, *others) for key, value in state.tensors.items()}
            tensors, missing, used = {}, [], set()
            for name, (key, is_complex) in first.facts["names"].items():
                if (tensor := stored.get(f"model/{key}")) is None:
                    missing.append(name)
                    continue
                # safetensors refuses tensors that share memory, so each name of a tie gets its own copy.
                tensor = tensor.clone() if key in used else tensor
                tensors[name] = torch.view_as_complex(tensor) if is_complex else tensor
                used.add(key)
            return Model(tensors, int(first.facts["step"] + 1e-6), missing)
        except MALFORMED as error:
            raise PeerError(f"the state is malformed: {error!r}") from None

    @staticmethod
    def stored(path: Path) -> "Model":
        """From a state folder, which its peer may be using, or from one checkpoint."""
        state, file = newest_checkpoint(path) if path.is_dir() else (read_checkpoint(path), path)
        name = state.facts.get("frozen")
        beside = [frozen_path(folder, name) for folder in file.absolute().parents[:2]] if name else []
        return Model.of([state, *[read_checkpoint(frozen) for frozen in beside if frozen.exists()][:1]])

    def write(self, path: Path) -> None:
        if path.exists():
            try:
                read_checkpoint(path)
            except UsageError:
                pass
            else:
                raise UsageError(f"{path} is one of a peer's own checkpoints: choose another output")
        write_tensors(self.tensors, {"format": "pt", "step": str(self.step)}, path)
