"""Fused kernels for a GPU, once another process has compiled and checked them.

Compiling in the trainer's process would harm it from any thread: the compiler holds the interpreter for
many seconds, and ends by putting back the random state that it found when it began.
"""

import atexit
import hashlib
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import platformdirs
import torch
from torch import Tensor

from peer.tensors import kernels
from peer.text import log

KERNELS = (kernels.offer, kernels.mix)
COMPILER_MEMORY = 1 << 31  # bytes of the GPU that the compiling process may need
SOURCES = ("codecs.py", "kernels.py", "compiling.py")

Fused = Callable[[list[Tensor]], Sequence[Tensor]]


class Fuser:
    def __init__(self, device: torch.device, cache_folder: Path | None = None) -> None:
        self.ready: dict[tuple[str, str], Fused] = {}  # by codec and kernel
        self.failure: str | None = None
        self._device = device
        self._cache_folder = cache_folder or platformdirs.user_cache_path("peer") / "kernels"
        self._asked: set[str] = set()
        self._thread: threading.Thread | None = None
        self._child: subprocess.Popen[str] | None = None
        self._closed = False
        self._starting = threading.Lock()
        atexit.register(self._close)

    def wants(self, codec: str) -> bool:
        """One codec at a time, and none after a failure: the next would lack the same compiler."""
        busy = self._thread is not None and self._thread.is_alive()
        return not (codec in self._asked or busy or self.failure)

    def prepare(self, codec: str) -> None:
        """Returns at once. The kernels appear in `ready` later, or never."""
        self._asked.add(codec)
        self._thread = threading.Thread(target=self._prepare, args=(codec,), name="peer-fusing", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _prepare(self, codec: str) -> None:
        try:
            folder = self._cache_folder / self._fingerprint()
            paths = {kernel.__name__: package_path(folder, codec, kernel.__name__) for kernel in KERNELS}
            if not all(path.exists() for path in paths.values()):
                self._compile(codec, folder)
            self.ready.update({(codec, name): load(path, self._device) for name, path in paths.items()})
        except Exception as error:  # whatever went wrong, the kernels as written still work
            self.failure = str(error)
            if not self._closed:
                log.info("the codecs run unfused, which is slower: %r", self.failure[-300:])

    def _compile(self, codec: str, folder: Path) -> None:
        command = [sys.executable, "-m", "peer.tensors.compiling", codec, str(self._device), str(folder)]
        with self._starting:
            if self._closed:
                raise RuntimeError("the process is ending")
            # From the package's own folder, so that no file in the user's can shadow a module.
            self._child = child = subprocess.Popen(
                command,
                cwd=Path(__file__).parents[2],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
        output = child.communicate()[0].strip()
        if child.returncode:
            raise RuntimeError(output.rpartition("\n")[2] or f"the compiler ended with {child.returncode}")

    def _fingerprint(self) -> str:
        if self._device.type == "cuda":
            hardware = f"{torch.cuda.get_device_name(self._device)} {self._device.index}"
        else:
            hardware = torch.backends.cpu.get_cpu_capability()
        sources = b"".join(Path(__file__).with_name(name).read_bytes() for name in SOURCES)
        return hashlib.sha256(f"{torch.__version__} {hardware}".encode() + sources).hexdigest()[:16]

    def _close(self) -> None:
        with self._starting:
            self._closed = True
        if self._child:
            self._child.kill()
        if self._thread:
            self._thread.join(5)  # a thread that is inside torch when Python exits aborts the process


@cache
def fuser_for(device: torch.device) -> Fuser | None:
    """None on the host, where compiling would take the trainer's own cores."""
    return Fuser(device) if device.type == "cuda" else None


def package_path(folder: Path, codec: str, kernel: str) -> Path:
    return folder / f"{codec}-{kernel}.pt2"


def load(path: Path, device: torch.device) -> Fused:
    from torch._inductor import aoti_load_package

    index = -1 if device.index is None else device.index
    # The loader's own call takes flat lists, which saves parsing a signature each time.
    run: Fused = aoti_load_package(str(path), device_index=index).loader.run
    return run
