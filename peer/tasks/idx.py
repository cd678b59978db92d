"""Images and labels in IDX files, the format of MNIST."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from peer.errors import UsageError
from peer.tasks.files import reading, visible
from peer.tasks.labelled import Labelled
from peer.text import listing

IMAGES = re.compile(r"(?P<set>.*)images[-._]idx3[-._]ubyte(\.gz)?", re.IGNORECASE)
HELD_OUT = re.compile(r"t10k|test", re.IGNORECASE)
UNSIGNED_BYTES = 8
CHUNK = 1 << 24


def read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    with reading(path), path.open("rb") as raw:
        # By content, since browsers unpack a download and keep its name.
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        try:
            header = file.read(4 + 4 * dimensions)
            if len(header) < 4 + 4 * dimensions or header[:4] != bytes([0, 0, UNSIGNED_BYTES, dimensions]):
                raise UsageError(f"--data: {path} is not an IDX file of bytes in {dimensions} dimensions")
            shape, body = struct.unpack(f">{dimensions}I", header[4:]), bytearray()
            size = math.prod(shape)
            # In chunks, so that memory follows what is there and not what the header claims.
            while len(body) <= size and (chunk := file.read(CHUNK)):
                body += chunk
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UsageError(f"--data: {path} is damaged: {error}") from None
    if not size:
        raise UsageError(f"--data: {path} is empty")
    if len(body) != size:
        found = "more" if len(body) > size else len(body)
        raise UsageError(f"--data: the header of {path} promises {size} bytes, and it has {found}")
    return np.frombuffer(body, np.uint8).reshape(shape)


def open_idx(folder: Path) -> tuple[Labelled, Labelled | None] | None:
    """The training set and the held-out set, if any. None if the folder has no IDX images."""
    files = [path for path in visible(folder) if path.is_file()]
    # By set, so that a file and its gzipped copy count once.
    sets = {match["set"]: path for path in reversed(files) if (match := IMAGES.fullmatch(path.name))}
    if not sets:
        return None
    held_out = [name for name in sets if HELD_OUT.search(name)]
    training = [name for name in sets if name not in held_out]
    if len(training) != 1 or len(held_out) > 1:
        names = listing(path.name for path in sets.values())
        raise UsageError(f"--data: {folder} should have one training set and at most one test set: {names}")

    def read(name: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        pattern = re.compile(re.escape(name) + r"labels[-._]idx1[-._]ubyte(\.gz)?", re.IGNORECASE)
        path = next((path for path in files if pattern.fullmatch(path.name)), None)
        if path is None:
            raise UsageError(f"--data: {sets[name]} has no {name}labels-idx1-ubyte beside it")
        pixels, labels = read_idx(sets[name], 3), read_idx(path, 1)
        if len(pixels) != len(labels):
            raise UsageError(f"--data: {len(pixels)} images in {sets[name]}, but {len(labels)} in {path}")
        return pixels[:, None], labels

    parts = [read(name) for name in training + held_out]
    if len(shapes := {"x".join(map(str, pixels.shape[2:])) for pixels, _ in parts}) > 1:
        raise UsageError(f"--data: the training and test images in {folder} differ: {listing(shapes)}")
    classes = 1 + max(int(labels.max()) for _, labels in parts)
    first, *rest = (_in_memory(pixels, labels, classes) for pixels, labels in parts)
    return first, rest[0] if rest else None


def _in_memory(pixels: NDArray[np.uint8], labels: NDArray[np.uint8], classes: int) -> Labelled:
    return Labelled(labels.astype(np.int64), classes, lambda rows: (pixels[rows], rows))
