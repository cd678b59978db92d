"""A folder of image files, with a subfolder for each class."""

import importlib.util
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from peer.errors import UsageError
from peer.tasks.files import files_under, visible
from peer.tasks.labelled import Labelled, Rows
from peer.text import listing, log

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")  # some others would start a program
HELD_OUT = ("val", "valid", "validation", "test")  # the first that exists


def open_image_folder(folder: Path, side: int) -> tuple[Labelled, Labelled | None]:
    """The training set, and the held-out set if the folder is laid out as train/ and val/ or test/."""
    subfolders = {path.name.lower(): path for path in visible(folder) if path.is_dir()}
    roots = [folder]
    # "train" may also be one class among vehicles; then its images lie directly in it.
    if "train" in subfolders and any(path.is_dir() for path in visible(subfolders["train"])):
        roots = [subfolders["train"], *[subfolders[name] for name in HELD_OUT if name in subfolders][:1]]
    training, *others = map(_classes, roots)
    if len(training) < 2 or not any(training.values()):
        raise UsageError(
            f"--data: {roots[0]} should hold IDX files such as train-images-idx3-ubyte, "
            "or a subfolder of images for each of two or more classes"
        )
    if importlib.util.find_spec("PIL") is None:
        raise UsageError("--data: a folder of images needs Pillow: pip install 'gossip-peer[images]'")
    held_out = {name: files for other in others for name, files in other.items() if files}
    if unknown := held_out.keys() - training.keys():
        raise UsageError(f"--data: {roots[1]} has classes that {roots[0]} lacks: {listing(unknown)}")
    names = list(training)
    return _on_disk(training, names, side), _on_disk(held_out, names, side) if held_out else None


def _classes(root: Path) -> dict[str, list[Path]]:
    """An empty subfolder is a class that only other peers have images of."""
    classes = {}
    for folder in filter(Path.is_dir, visible(root)):
        files = list(files_under(folder))
        images = [path for path in files if path.suffix.lower() in SUFFIXES]
        if images or not files:
            classes[folder.name] = images
    return classes


def _on_disk(files: dict[str, list[Path]], names: Sequence[str], side: int) -> Labelled:
    paths = [path for name in names for path in files.get(name, ())]
    labels = np.repeat(np.arange(len(names), dtype=np.int64), [len(files.get(name, ())) for name in names])

    def read(rows: Rows) -> tuple[NDArray[np.uint8], Rows]:
        pixels = np.empty((len(rows), 3, side, side), np.uint8)

        def decode(place: int) -> bool:
            try:
                pixels[place] = read_image(paths[rows[place]], side)
            except Exception:  # Pillow's decoders raise many kinds
                return False
            return True

        with ThreadPoolExecutor() as pool:
            good = np.fromiter(pool.map(decode, range(len(rows))), bool, len(rows))
        if good.all():
            return pixels, rows
        bad = listing((str(paths[row]) for row in rows[~good]), most=3)
        if not good.any():
            raise UsageError(f"--data: cannot read any of these as an image: {bad}")
        log.warning("skipped as damaged or unreadable: %s", bad)
        return pixels[good], rows[good]

    return Labelled(labels, len(names), read)


def read_image(path: Path, side: int) -> NDArray[np.uint8]:
    """The middle square, upright, in RGB on white."""
    from PIL import Image, ImageOps

    with Image.open(path, formats=FORMATS) as file:
        file.draft("RGB", (4 * side, 4 * side))  # a JPEG decodes much faster at a fraction of its size
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    square = ImageOps.fit(image.convert("RGBA"), (side, side))
    white = Image.new("RGBA", square.size, "white")
    return np.asarray(Image.alpha_composite(white, square).convert("RGB")).transpose(2, 0, 1)
