"""Processor time of one step in Lightning and Transformers: without the callback, alone, and with a partner.

python benchmarks/trainers.py [STEPS]
"""

import logging
import multiprocessing
import secrets
import statistics
import sys
import tempfile
import time
import warnings

import lightning
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

from peer.integrations.lightning import PeerCallback as LightningCallback
from peer.integrations.transformers import PeerCallback as TransformersCallback
from peer.lab.daemons import free_ports

WARM_UP, REPEATS, BATCH = 20, 3, 32
SAMPLES = [{"x": x, "labels": x.sum()} for x in torch.randn(100 * BATCH, 64)]


class Model(lightning.LightningModule):
    """83,000 parameters."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 1)
        )
        self.clocks = []

    def forward(self, x, labels):
        self.clocks.append((time.thread_time(), time.process_time()))
        return {"loss": (self.layers(x)[:, 0] - labels).square().mean()}

    def training_step(self, batch):
        return self(**batch)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.LinearLR(optimizer), "interval": "step"}]


def in_lightning(model, steps, settings, folder):
    callbacks = [LightningCallback(**settings)] if settings else []
    trainer = lightning.Trainer(
        max_steps=steps, accelerator="cpu", callbacks=callbacks, default_root_dir=folder, logger=False,
        enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=False,
    )  # fmt: skip
    trainer.fit(model, DataLoader(SAMPLES, BATCH, shuffle=True))


def in_transformers(model, steps, settings, folder):
    callbacks = [TransformersCallback(**settings)] if settings else []
    args = transformers.TrainingArguments(
        folder, max_steps=steps, per_device_train_batch_size=BATCH, use_cpu=True,
        save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    trainer = transformers.Trainer(model, args, train_dataset=SAMPLES, callbacks=callbacks)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def measure(fit, steps, settings):
    """Milliseconds a step, of the training thread and of the whole process."""
    model = Model()
    with tempfile.TemporaryDirectory() as folder:
        fit(model, steps, settings, folder)
    clocks = model.clocks[WARM_UP:]
    return [
        1000 * (end - start) / (len(clocks) - 1) for start, end in zip(clocks[0], clocks[-1], strict=True)
    ]


def measure_peers(fit, steps, count):
    places = [f"127.0.0.1:{port}" for port in free_ports(2)[:count]]
    shared = {"run": "bench", "secret": secrets.token_hex(16), "mdns": False, "min_peers": count}
    peers = [{**shared, "listen": place, "peers": places[:index]} for index, place in enumerate(places)]
    with multiprocessing.get_context("fork").Pool(max(count, 1)) as pool:
        return pool.starmap(measure, [(fit, steps, settings) for settings in peers or [None]])


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    steps = int(sys.argv[1]) if sys.argv[1:] else 500
    for fit in (in_lightning, in_transformers):
        rows = {"no callback": [], "alone": [], "two peers": []}
        for _ in range(REPEATS):
            for count, row in enumerate(rows.values()):
                row += measure_peers(fit, steps, count)
        for name, row in rows.items():
            thread, process = map(statistics.median, zip(*row, strict=True))
            print(f"{fit.__name__[3:]:13}{name:13}training thread {thread:.2f} ms, process {process:.2f} ms")
