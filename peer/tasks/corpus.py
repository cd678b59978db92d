"""Text files as one long run of bytes, read from disk a window at a time."""

import bisect
import codecs
import itertools
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from peer.errors import UsageError
from peer.tasks.files import files_under, reading
from peer.text import listing, log

NOT_THE_LIBRARY = ("site-packages", "dist-packages", "__pycache__", "test", "tests", "idle_test")
HEAD = 4096  # bytes in which a NUL marks a file as binary


class Corpus:
    def __init__(self, paths: Iterable[Path]) -> None:
        self.binary: list[Path] = []
        self._files: list[tuple[Path, int]] = []  # each with the length of its byte-order mark
        sizes = []
        for path in paths:
            with reading(path), path.open("rb") as file:
                head, size = file.read(HEAD), path.stat().st_size
            mark = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
            if b"\0" in head:
                self.binary.append(path)
            elif size > mark:
                self._files.append((path, mark))
                sizes.append(size - mark)
        self._starts = [0, *itertools.accumulate(sizes)]
        self.size = self._starts[-1]

    def read(self, start: int, end: int) -> bytes:
        """With CRLF as LF, so the result may be as short as half the range."""
        parts = []
        while start < end:
            index = bisect.bisect_right(self._starts, start) - 1
            (path, mark), length = self._files[index], min(end, self._starts[index + 1]) - start
            with reading(path), path.open("rb") as file:
                file.seek(mark + start - self._starts[index])
                parts.append(file.read(length))
            if len(parts[-1]) < length:
                raise UsageError(f"--data: {path} has become shorter since the start")
            start += length
        return b"".join(parts).replace(b"\r\n", b"\n")


def open_corpus(data: Path | None) -> Corpus:
    """A file, a folder, or by default the source of Python's own library."""
    if data is None:
        library = files_under(Path(sysconfig.get_path("stdlib")), NOT_THE_LIBRARY)
        return Corpus(path for path in library if path.suffix == ".py")
    with reading(data):
        if data.exists() and not (data.is_dir() or data.is_file()):
            raise UsageError(f"--data: {data} should be a file or a folder, since it is read out of order")
        corpus = Corpus(files_under(data) if data.is_dir() else [data])
    if corpus.binary:
        names = listing(path.name for path in corpus.binary)
        if not corpus.size:
            raise UsageError(f"--data: no plain text in {data}; binary, compressed or UTF-16: {names}")
        log.warning("skipped as binary, compressed or UTF-16: %s", names)
    return corpus
