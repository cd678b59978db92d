"""The state folder: a peer's name and checkpoints, locked while the peer lives."""

import contextlib
import json
import os
import time
import zlib
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from peer import forks
from peer.errors import PeerError, UsageError
from peer.settings import read_file
from peer.tensors.raw import to_bytes
from peer.text import log
from peer.training.state import MALFORMED, State

FORMAT = 1
LATEST, PREVIOUS = "checkpoint.safetensors", "checkpoint.previous.safetensors"


class FolderInUseError(UsageError):
    pass


class DamagedError(UsageError):
    pass


class NoCheckpointError(UsageError):
    pass


def user_state_path() -> Path:
    return platformdirs.user_state_path("peer", appauthor=False)


def frozen_path(folder: Path, digest: str) -> Path:
    return folder / f"frozen-{digest}.safetensors"


def write_checkpoint(state: State, path: Path, previous: Path | None = None) -> None:
    facts = json.dumps(state.facts)
    metadata = {"peer_format": str(FORMAT), "facts": facts, "crc32": _checksum(facts, state)}
    write_tensors(state.tensors, metadata, path, previous)


def write_tensors(
    tensors: dict[str, Tensor], metadata: dict[str, str], path: Path, previous: Path | None = None
) -> None:
    """Atomic: a kill or a full disk leaves the earlier files as they were."""
    draft = path.with_suffix(".draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, draft, metadata)
        _sync(draft)
        if previous and path.exists():
            path.replace(previous)
        draft.replace(path)
        if os.name == "posix":
            _sync(path.parent)
    except (OSError, SafetensorError) as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise PeerError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from None


def read_checkpoint(path: Path) -> State:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
            version = int(metadata["peer_format"])
            if version > FORMAT:
                raise UsageError(
                    f"{path} has format {version}, from a newer version of peer: upgrade to read it"
                )
            names = file.keys()
            state = State({name: file.get_tensor(name) for name in names}, json.loads(metadata["facts"]))
        if _checksum(metadata["facts"], state) != metadata["crc32"]:
            raise ValueError("its checksum is wrong")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    except (SafetensorError, *MALFORMED) as error:
        raise DamagedError(f"{path} is damaged ({str(error)[:200]})") from None
    return state


def newest_checkpoint(folder: Path) -> tuple[State, Path]:
    """The newest one that is whole, and its file. Damage is never a reason to start over."""
    latest, previous = folder / LATEST, folder / PREVIOUS
    try:
        if latest.exists():
            return read_checkpoint(latest), latest
    except DamagedError as error:
        if not previous.exists():
            raise
        log.warning("%s, so the one before it is used", error)
    if not previous.exists():
        raise NoCheckpointError(f"{folder} holds no checkpoint yet")
    return read_checkpoint(previous), previous


def aside_path(folder: Path, label: str) -> Path:
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{label}"
    candidates = (folder / "set-aside" / f"{stem}{f'-{n}' if n else ''}.safetensors" for n in range(10**6))
    return next(path for path in candidates if not path.exists())


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._held = contextlib.ExitStack()
        lock = FileLock(self.path / "lock", timeout=0, thread_local=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._held.enter_context(lock)
            self._held.enter_context(forks.keep_from_children(file=self.path / "lock"))
        except Timeout:
            raise FolderInUseError(
                f"state_dir: another peer is using {path}; give each peer its own"
            ) from None
        except OSError as error:
            raise UsageError(f"state_dir: cannot use {path}: {error.strerror}") from None

    def close(self) -> None:
        self._held.close()

    def name(self, default: str) -> str:
        """The name kept here; `default` becomes it if there is none."""
        file = self.path / "name"
        if file.exists() and (name := read_file(file, "name file").strip()):
            return name
        try:
            file.write_text(default + "\n", encoding="utf-8")
        except OSError as error:
            raise UsageError(f"state_dir: cannot write {file}: {error.strerror}") from None
        return default

    def save(self, state: State) -> None:
        write_checkpoint(state, self.path / LATEST, self.path / PREVIOUS)

    def load(self) -> State | None:
        try:
            state, file = newest_checkpoint(self.path)
        except NoCheckpointError:
            return None
        except DamagedError as error:
            raise UsageError(f"{error}; `fresh` sets it aside and starts over") from None
        if file.name == PREVIOUS and (self.path / LATEST).exists():
            log.info("set the damaged one aside as %s", self._move_aside(self.path / LATEST, "damaged"))
        return state

    def set_aside(self) -> None:
        for file, label in ((PREVIOUS, "previous"), (LATEST, "latest")):
            if (self.path / file).exists():
                moved = self._move_aside(self.path / file, label)
                if file == LATEST:
                    log.info("set the checkpoint aside as %s", moved)

    def _move_aside(self, path: Path, label: str) -> Path:
        target = aside_path(self.path, label)
        target.parent.mkdir(exist_ok=True)
        return path.replace(target)


def _checksum(facts: str, state: State) -> str:
    total = zlib.crc32(facts.encode())
    for name, tensor in sorted(state.tensors.items()):
        total = zlib.crc32(
            to_bytes(tensor), zlib.crc32(f"{name}{tensor.dtype}{list(tensor.shape)}".encode(), total)
        )
    return str(total)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
