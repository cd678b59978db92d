import copy
import gzip
import itertools
import json
import os
import pickle
import struct
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import addresses
from torch import nn

from peer import UsageError
from peer.cli import main
from peer.settings import load_settings
from peer.tasks import Options, Shard, Task, images
from peer.tasks.accumulation import Accumulated
from peer.tasks.corpus import open_corpus
from peer.tasks.gpt import GPT
from peer.tasks.image_folder import read_image
from peer.tasks.runner import Stepper, evaluate, run_task, train_alone
from peer.tasks.schedules import SCHEDULES
from peer.tasks.task import build_task
from peer.tasks.text import SIZES

SPIRAL = f"{Path(__file__).parents[1] / 'examples' / 'task.py'}:spiral"


def build(name, **options):
    return build_task(name, Options(**options))


def draw(task, count=1):
    return list(itertools.islice(task.batches, count))


def windows(task, count):
    return [bytes(row.tolist()) for batch in draw(task, count) for row in batch]


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def call(monkeypatch, capsys, *arguments):
    """The `peer` command in this process: its status, stdout and stderr."""
    monkeypatch.setattr(sys, "argv", ["peer", *map(str, arguments)])
    with pytest.raises(SystemExit) as ending:
        main()
    return (ending.value.code or 0, *capsys.readouterr())


# Shards


@given(st.lists(st.integers(0, 6), max_size=60), st.integers(1, 9), st.none() | st.floats(0, 1))
def test_each_row_is_in_exactly_one_shard(labels, count, skew):
    rows = []
    for index in range(count):
        try:
            rows += Shard(index, count).rows(labels, skew).tolist()
        except UsageError as error:
            assert "too small" in str(error)
    assert sorted(rows) == list(range(len(labels)))


def test_skew_is_the_share_of_each_class_on_one_shard():
    labels = torch.arange(6000) % 10

    def table(count, skew):
        return torch.stack([labels[Shard(k, count).rows(labels, skew)].bincount() for k in range(count)])

    assert table(4, None).tolist() == [[150] * 10] * 4
    assert table(4, 0.8).tolist() == [[480 if c % 4 == k else 40 for c in range(10)] for k in range(4)]
    assert table(20, 0.7)[:, 3].tolist() == [210 if k % 10 == 3 else 10 for k in range(20)]


# Text


@pytest.fixture
def numbered():
    """Text in which a window tells where it is from."""
    return write("numbers.txt", b"".join(b"%07d\n" % line for line in range(20_000)))


def lines_in(drawn):
    return {int(line) for window in drawn for line in window.split(b"\n") if len(line) == 7}


def test_text_learns_the_library_by_default():
    task = build("text")
    assert evaluate(task)["loss"] > 5
    assert train_alone(task, 40)["loss"] < 3.6
    assert task.model.head.weight is task.model.tokens.weight


def test_sizes_of_gpt():
    with torch.device("meta"):
        models = [GPT(size.layers, size.width, size.heads, size.context) for size in SIZES.values()]
    counts = [sum(weight.numel() for weight in model.parameters()) for model in models]
    assert counts == pytest.approx([1e5, 1e6, 1e7, 1e8], rel=0.2)


def test_gpt_does_not_see_what_it_predicts():
    model, tokens = GPT(2, 16, 2, 8), torch.tensor([[1, 2, 3, 4, 5, 6], [1, 2, 3, 9, 9, 9]])
    first, second = model(tokens)
    assert torch.allclose(first[:3], second[:3], atol=1e-6)
    assert not torch.allclose(first[3], second[3], atol=1e-3)


def test_batches_differ_by_seed_and_shard_and_the_held_out_text_does_not(numbered):
    choices = [(0, 0), (0, 0), (1, 0), (2**32, 0), (0, 1)]
    tasks = [build("text", data=numbered, seed=seed, shard=Shard(k, 2)) for seed, k in choices]
    drawn = [tuple(windows(task, 1)) for task in tasks]
    assert drawn[0] == drawn[1]
    assert len(set(drawn)) == 4
    for task in tasks:
        task.model.load_state_dict(tasks[0].model.state_dict())
    assert len({evaluate(task)["loss"] for task in tasks}) == 1


def test_shards_and_held_out_text_do_not_overlap(numbered):
    tasks = [build("text", data=numbered, shard=Shard(k, 2), seed=k, batch_size=100) for k in range(2)]
    seen = []
    tasks[0].model.register_forward_pre_hook(lambda _, inputs: seen.extend(map(bytes, inputs[0].tolist())))
    evaluate(tasks[0])
    parts = [lines_in(seen), *(lines_in(windows(task, 20)) for task in tasks)]
    assert all(parts)
    assert len(set.union(*parts)) == sum(map(len, parts))


def test_skewed_text_is_mostly_one_region(numbered):
    drawn = windows(build("text", data=numbered, shard=Shard(1, 4), skew=0.8, batch_size=100), 10)
    inside = [5000 <= min(lines_in([window])) < 10_000 for window in drawn]
    assert np.mean(inside) == pytest.approx(0.8, abs=0.05)


def test_a_folder_of_text_as_people_save_it(caplog):
    write("text/b/deep.md", "\ufeffsecond \u00e9\r\n".encode())
    write("text/a.txt", b"first\n")
    write("text/empty.txt", b"")
    write("text/.git/config", b"hidden")
    write("text/logo.png", b"\x89PNG\0\0")
    Path("text/b/loop").symlink_to("..")
    Path("text/broken").symlink_to("nowhere")
    os.mkfifo("text/pipe")
    corpus = open_corpus(Path("text"))
    assert corpus.read(0, corpus.size) == "first\nsecond \u00e9\n".encode()
    assert "logo.png" in caplog.text


def test_windows_are_whole_when_every_line_end_shrinks():
    assert set(windows(build("text", data=write("blank.txt", b"\r\n" * 2000)), 20)) <= {
        b"\n" * 65,
        b"\n" * 64 + b"\r",
    }


def test_gigabytes_of_text_are_not_loaded():
    with write("huge.txt", b"text " * 1000).open("r+b") as file:
        file.truncate(200 << 30)  # sparse
    assert draw(build("text", data=Path("huge.txt")))[0].shape == (8, 65)


@pytest.mark.parametrize("shards", [1, 19, 20])
def test_too_little_text_says_how_much_is_enough(shards):
    def attempt(size):
        return build("text", data=write("short.txt", b"x" * size), shard=Shard(shards - 1, shards))

    with pytest.raises(UsageError, match="has 0 bytes") as refusal:
        attempt(0)
    enough = int(str(refusal.value).split()[-1])
    with pytest.raises(UsageError, match=f"at least {enough}"):
        attempt(enough - 1)
    assert windows(attempt(enough), 1)[0] == b"x" * 65


def test_text_that_cannot_be_read(numbered):
    with pytest.raises(UsageError, match=r"missing\.txt: No such file"):
        build("text", data=Path("missing.txt"))
    with pytest.raises(UsageError, match="UTF-16"):
        build("text", data=write("wide.txt", "text".encode("utf-16") * 999))
    task = build("text", data=numbered)
    write(numbered, b"")
    with pytest.raises(UsageError, match="has become shorter"):
        draw(task)


# Images


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def stripes(count):
    """Class k has a bright row k."""
    labels = (np.arange(count) % 3).astype(np.uint8)
    pixels = np.random.default_rng(count).integers(0, 100, (count, 10, 12), dtype=np.uint8)
    pixels[np.arange(count), labels] = 255
    return pixels, labels


@pytest.fixture
def idx_folder():
    for name, count in (("train", 300), ("t10k", 60)):
        pixels, labels = stripes(count)
        write(f"idx/{name}-images-idx3-ubyte.gz", gzip.compress(idx(pixels)))
        write(f"idx/{name}-labels.idx1-ubyte", idx(labels))
    return Path("idx")


def test_images_learns_idx_files_with_or_without_a_test_set(idx_folder):
    write("idx/._train-images-idx3-ubyte.gz", b"left by macOS")
    write("idx/train-images-idx3-ubyte", idx(stripes(300)[0]))
    assert train_alone(build("images", data=idx_folder), 40)["accuracy"] == 1
    Path("idx/t10k-images-idx3-ubyte.gz").unlink()
    task = build("images", data=idx_folder, batch_size=540)
    assert len(draw(task)[0][0].unique(dim=0)) == 270  # two epochs, less the tenth that is held out


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("train-images-idx3-ubyte.gz", lambda old: old[:-200], "is damaged"),
        ("train-images-idx3-ubyte.gz", lambda old: old[:-8] + bytes(8), "is damaged"),
        ("train-images-idx3-ubyte.gz", lambda old: b"<html>Not found</html>", "not an IDX file"),
        ("train-images-idx3-ubyte.gz", lambda old: b"\0\0\x08\x03" + b"\xff" * 20, "and it has 8"),
        ("train-images-idx3-ubyte.gz", lambda old: b"\0\0\x08\x03" + bytes(12), "is empty"),
        ("train-labels.idx1-ubyte", lambda old: old + b"\0", "and it has more"),
        ("train-labels.idx1-ubyte", lambda old: b"", "not an IDX file"),
        ("train-labels.idx1-ubyte", lambda old: idx(stripes(299)[1]), "300 images .* but 299"),
        ("t10k-images-idx3-ubyte.gz", lambda old: idx(np.zeros((60, 9, 9), np.uint8)), "10x12, 9x9"),
    ],
)
def test_bad_idx_files_are_refused(idx_folder, name, damage, message):
    write(idx_folder / name, damage((idx_folder / name).read_bytes()))
    with pytest.raises(UsageError, match=message):
        build("images", data=idx_folder)


def test_images_with_no_data_says_how_to_get_some(monkeypatch):
    monkeypatch.setattr(images, "FASHION_MNIST", Path("not-installed"))
    with pytest.raises(UsageError, match="apt install dataset-fashion-mnist"):
        build("images")
    with pytest.raises(UsageError, match="a subfolder of images"):
        build("images", data=Path())
    with pytest.raises(UsageError, match="No such file"):
        build("images", data=Path("missing"))


@pytest.mark.skipif(not images.FASHION_MNIST.is_dir(), reason="needs dataset-fashion-mnist")
def test_images_learns_fashion_mnist_by_default():
    assert train_alone(build("images"), 100)["accuracy"] > 0.75


def save(path, image, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return Path(path)


def test_a_folder_of_images_as_people_save_it(caplog):
    kinds = [("RGB", "JPG"), ("L", "png"), ("RGBA", "PNG"), ("P", "gif"), ("CMYK", "jpeg"), ("RGB", "webp")]
    for (name, shade), (index, (mode, suffix)) in itertools.product(
        {"dark": 20, "light": 230}.items(), enumerate(kinds * 2)
    ):
        image = Image.new("RGB", (20 + 9 * index, 70 - index), (shade + index,) * 3).convert(mode)
        save(f"photos/{name}/{'trip/' * (index % 2)}{index}.{suffix}", image)
    whole = save("photos/dark/cut.jpg", Image.effect_noise((200, 200), 50)).read_bytes()
    write("photos/dark/cut.jpg", whole[: len(whole) // 2])
    for stray in (
        "dark/Thumbs.db",
        "dark/._0.JPG",
        "light/zero.png",
        "notes/a.txt",
        ".cache/a.png",
        "README",
    ):
        write(f"photos/{stray}", b"")
    task = build("images", data=Path("photos"), lr=0.005)
    assert task.model[-1].out_features == 2
    assert train_alone(task, 40)["accuracy"] == 1
    assert "cut.jpg" in caplog.text and "zero.png" in caplog.text
    assert "Thumbs" not in caplog.text and "._0" not in caplog.text


def test_a_folder_with_its_own_split_and_a_class_that_only_others_have():
    for path, colour in {"train/a/1.png": "red", "train/c/1.png": "blue", "val/c/1.png": "blue"}.items():
        save(f"photos/{path}", Image.new("RGB", (5, 5), colour))
    Path("photos/train/b").mkdir()
    task = build("images", data=Path("photos"), batch_size=4)
    assert set(draw(task)[0][1].tolist()) == {0, 2}
    assert train_alone(task, 30)["accuracy"] == 1
    save("photos/val/d/1.png", Image.new("RGB", (5, 5)))
    with pytest.raises(UsageError, match="lacks: d"):
        build("images", data=Path("photos"))


def test_images_are_read_as_a_viewer_shows_them():
    upright, exif = Image.linear_gradient("L"), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    expected = read_image(save("upright.png", upright), 16).astype(int)
    for path in (
        save("turned.jpg", upright.rotate(90), exif=exif),
        save("deep.png", Image.fromarray(np.asarray(upright).astype(np.uint16) * 257)),
    ):
        assert np.abs(read_image(path, 16) - expected).max() <= 3
    assert read_image(save("clear.png", Image.new("RGBA", (4, 4))), 8).min() == 255


def test_skewed_peers_weigh_as_much_as_their_data(idx_folder):
    tasks = [build("images", data=idx_folder, shard=Shard(k, 2), skew=0.8) for k in range(2)]
    assert [task.settings["weight"] for task in tasks] == pytest.approx([180 / 150, 120 / 150])


# Steps


def linear_task(batches=(), **fields):
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    return Task(model, optimizer, batches, lambda x: model(x).float().square().mean(), dict, **fields)


def test_accumulation_equals_one_large_batch_across_epochs():
    rows = torch.randn(6, 4)
    small, large = linear_task(), linear_task()
    groups = Accumulated(rows.split(2), 2)
    for group, same in zip(groups, torch.cat([rows, rows]).split(4), strict=False):
        assert Stepper(small)(group, 0).item() == pytest.approx(Stepper(large)(same, 0).item())
        assert torch.allclose(small.model.weight, large.model.weight)
    assert list(Accumulated([], 2)) == []


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_gives_the_same_clipped_gradient(precision, dtype):
    rows, kinds = torch.linspace(-0.1, 0.1, 32).view(8, 4), []
    for clip in (None, 0.1):
        exact, mixed = linear_task(clip=clip), linear_task(clip=clip, precision=precision)
        mixed.model.register_forward_hook(lambda _, __, output: kinds.append(output.dtype))
        for task in (exact, mixed):
            Stepper(task).backward(rows, 0)
        assert torch.allclose(mixed.model.bias.grad, exact.model.bias.grad, rtol=0.03)
    assert float(exact.model.bias.grad.abs()) == pytest.approx(0.1, rel=0.05)
    assert kinds == [dtype] * 2


def test_an_overflow_changes_no_weight_and_the_scale_survives_a_restart(local):
    task = linear_task([torch.full((2, 4), 100.0)], precision="fp16")
    before = copy.deepcopy(task.model.weight)
    assert run_task(task, load_settings({"run": "t", "steps": 3}), Shard())["step"] == 3
    assert torch.equal(task.model.weight, before)

    again, scaled = linear_task([torch.ones(2, 4)], precision="fp16"), []

    def loss(x):
        value = again.model(x).float().mean()
        value.register_hook(lambda gradient: scaled.append(float(gradient)))
        return value

    run_task(replace(again, loss=loss), load_settings({"run": "t", "steps": 4}), Shard())
    assert scaled == [2**16 / 2**3]


@pytest.mark.parametrize(
    ("name", "factors"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.95, 0.475, 0]),
        ("cosine", [1, 0.994, 0.461, 0]),
        ("warmup-cosine", [0.01, 1, 0.5, 0]),
        ("trapezoid", [0.01, 1, 1, 0]),
    ],
)
def test_a_named_schedule_applies_to_any_task(name, factors):
    task, rates = build(SPIRAL, schedule=name, lr=2.0), []
    stepper = Stepper(task)
    for done in (0, 0.05, 0.525, 1.2):
        stepper.backward(draw(task)[0], done)
        rates.append(task.optimizer.param_groups[0]["lr"] / 2)
    assert rates == pytest.approx(factors, abs=1e-3)


def test_a_schedule_needs_a_length():
    with pytest.raises(UsageError, match="--steps"):
        run_task(linear_task(schedule=SCHEDULES["cosine"]), load_settings({"run": "t"}), Shard())


@pytest.mark.parametrize("name", ["text", SPIRAL])
def test_a_restart_with_the_same_seed_draws_new_batches(local, numbered, name):
    def first_batch(steps, fresh=False):
        task, seen = build(name, **({"data": numbered} if name == "text" else {})), []
        task.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].tolist()))
        run_task(task, load_settings({"run": "t", "steps": steps, "fresh": fresh}), Shard())
        return seen[0]

    assert first_batch(1) == first_batch(1, fresh=True) != first_batch(2)


# The commands


def test_options_that_a_task_keeps_can_go_to_a_worker():
    write("keeps.py", b"from peer.tasks import Task\ndef task(options):\n return Task(0, 0, options, 0, 0)")
    assert pickle.loads(pickle.dumps(build("keeps.py:task", seed=3).batches)) == Options(seed=3)


@pytest.mark.parametrize("verb", ["run", "simulate"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["digits", "--size", "small"], "--size: task digits has no use for it"),
        (["logistic", "--batch-size", "4"], "--batch-size: task logistic has no use for it"),
        ([SPIRAL, "--data", "."], "did not read options.data"),
        (["logistic", "--precision", "bf16"], "is for float32 weights"),
        (["text", "--size", "huge"], "one of tiny, small, medium, large"),
        (["text", "--skew", "80"], "a share from 0 to 1"),
        (["text", "--skew", "nan"], "a share from 0 to 1"),
        (["text", "--accumulate", "0"], "--accumulate: should be 1 or more"),
        (["text", "--precision", "int8"], "one of fp32, bf16, fp16"),
        (["text", "--schedule", "step"], "one of constant"),
        (["text", "--device", "abacus"], "--device: cannot use"),
    ],
)
def test_a_flag_that_cannot_take_effect_is_refused(local, monkeypatch, capsys, verb, arguments, message):
    status, _, errors = call(monkeypatch, capsys, verb, *arguments)
    assert status == 2
    assert message in errors.splitlines()[-1]


def test_simulate_takes_the_flags_for_a_task_of_ones_own(monkeypatch, capsys):
    flags = (
        "--nodes 3 --steps 250 --skew 0.8 --batch-size 8 --accumulate 2 --precision fp16 --schedule cosine"
    )
    status, output, _ = call(monkeypatch, capsys, "simulate", SPIRAL, *flags.split(), "--json")
    assert status == 0
    assert json.loads(output.splitlines()[-1])["metrics"]["accuracy"] > 0.8


def daemon(pipe, arguments, threads, **environment):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
    os.environ.pop("OMP_NUM_THREADS", None)
    torch.set_num_threads(threads)
    sys.argv = ["peer", *map(str, arguments)]
    with Path(f"{os.getpid()}.json").open("w+") as sys.stdout, pytest.raises(SystemExit):
        try:
            main()
        finally:
            sys.stdout.seek(0)
            pipe.send((sys.stdout.read(), torch.get_num_threads()))


def test_daemons_on_one_host_share_its_cores_and_end_with_one_cnn(spawn, idx_folder):
    places, cores = addresses(2), os.cpu_count()
    flags = ["--data", idx_folder, "--skew", 0.8, "--steps", 60, "--accumulate", 2, "--batch-size", 8]
    flags += ["--json", "--device", "cpu", "--peers", ",".join(places), "--max-local-steps", 2]
    processes = [
        spawn(daemon, ["run", "images", *flags, "--shard", f"{k}/2", "--listen", places[k]], cores)
        for k in range(2)
    ]
    (first, first_threads), (second, second_threads) = (process.receive() for process in processes)
    assert json.loads(first)["digest"] == json.loads(second)["digest"]
    assert json.loads(first)["metrics"]["accuracy"] > 0.9
    assert max(first_threads, second_threads) <= max(cores // 2, 1)


WATCHED = """
import os, pathlib
from peer.tasks.text import text

def task(options):
    built = text(options)
    loss, record = built.loss, pathlib.Path(f"rank-{os.environ['RANK']}.txt")

    def watched(batch):
        with record.open("a") as file:
            print(hash(tuple(batch.flatten().tolist())), built.model.norm.bias.tolist(), file=file)
        return loss(batch)

    built.loss = watched
    return built
"""


def test_the_ranks_of_a_torchrun_job_share_weights_and_not_batches(spawn, numbered):
    write("watched.py", WATCHED.encode())
    place, rendezvous = addresses(2)
    flags = ["--data", numbered, "--steps", 5, "--accumulate", 2, "--seed", 0, "--device", "cpu", "--json"]
    host, port = rendezvous.split(":")
    # What torchrun sets, without the seconds that it takes to start.
    job = {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "2", "MASTER_ADDR": host, "MASTER_PORT": port}
    arguments = ["run", "watched.py:task", *flags, "--listen", place, "--history", "history.csv"]
    ranks = [spawn(daemon, arguments, 1, **job, RANK=str(k), LOCAL_RANK=str(k)) for k in range(2)]
    (first, _), (second, _) = (process.receive() for process in ranks)
    assert (json.loads(first)["step"], second) == (5, "")
    assert Path("history.csv").read_text().count("seconds") == 1
    seen = [[line.split(" ", 1) for line in Path(f"rank-{k}.txt").read_text().splitlines()] for k in range(2)]
    assert len({batch for lines in seen for batch, _ in lines}) == 20
    assert [weights for _, weights in seen[0]] == [weights for _, weights in seen[1]]
    assert len({weights for _, weights in seen[0]}) == 5


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_tasks_train_on_a_gpu(idx_folder, precision):
    assert train_alone(build("text", device="cuda", precision=precision), 60)["loss"] < 3.6
    task = build("images", data=idx_folder, device="cuda", precision=precision)
    assert train_alone(task, 60)["accuracy"] == 1
