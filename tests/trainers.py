"""The scripts of test_integrations.py. One process pays for the imports, and each script is a fork of it."""

import contextlib
import gc
import io
import multiprocessing
import os
import pickle
import runpy
import signal
import sys
import time
import traceback
from pathlib import Path

import lightning
import psutil
import pytorch_lightning
import torch
import transformers
from safetensors.torch import load_file
from support import command, eventually, mlp
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, IterableDataset

import peer
from peer.integrations.lightning import PeerCallback as LightningCallback
from peer.integrations.transformers import PeerCallback as TransformersCallback
from peer.tensors.raw import digest

EXAMPLES = Path(__file__).parents[1] / "examples"
LORA = runpy.run_path(str(EXAMPLES / "lora.py"))
BATCH, BATCHES = 4, 10
RATE = 0.05


def serve(pipe):
    gc.freeze()  # or each fork copies every object to collect them
    pipe.send("ready")
    while True:
        if order := pipe.recv():
            child = multiprocessing.get_context("fork").Process(target=_run, args=order)
            child.start()
            pipe.send(child.pid)
        else:
            for child in multiprocessing.active_children():
                child.kill()
                child.join()
            pipe.send(None)


def _run(script, options, environment, folder):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    with Path("log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        result = globals()[script](**options)
    except BaseException:
        result = traceback.format_exc()
    Path("partial").write_bytes(pickle.dumps(result))
    Path("partial").rename("result")


def fingerprint(state):
    return digest([state[name] for name in sorted(state)]).hex()


def samples(count=BATCH * BATCHES):
    inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(0))
    return [{"index": index, "x": x, "labels": x.sum()} for index, x in enumerate(inputs)]


class Stream(IterableDataset):
    """Random samples, drawn in the loader's worker."""

    def __iter__(self):
        data = samples()
        for index in torch.randperm(len(data)):
            yield data[index]


class Witness:
    """Records each training batch, and acts out `events`: own batch number -> a method's name."""

    def __init__(self, callback, events, pause):
        self.callback, self.events, self.pause = callback, events, pause
        self.batches, self.rates, self.losses, self.judged = [], [], [], []
        self.stop = False

    def before_batch(self, optimizer):
        self.rates.append((self.callback.swarm.step, optimizer.param_groups[0]["lr"]))
        time.sleep(self.pause)

    def in_batch(self, indices, loss):
        self.batches.append(indices.tolist())
        self.losses.append(loss.item())
        if event := self.events.get(len(self.batches)):
            getattr(self, event)()

    def crash(self):
        raise ZeroDivisionError

    def terminate(self):
        os.kill(os.getpid(), signal.SIGTERM)

    def interrupt(self):
        os.kill(os.getpid(), signal.SIGINT)

    def ask_to_stop(self):
        self.stop = True

    def mark(self):
        Path("../mark").touch()

    def await_mark(self):
        eventually(Path("../mark").exists)

    def await_company(self):
        self.mark()
        eventually(lambda: [m["role"] for m in self.callback.swarm.status()["members"]] == ["training"] * 2)

    def watch(self, fit, model):
        error = None
        try:
            fit()
        except BaseException as caught:
            error = repr(caught) if not isinstance(caught, SystemExit) else f"SystemExit({caught.code})"
            traceback.print_exc()
        result = {"error": error, "weights": fingerprint(model.state_dict())}
        with contextlib.suppress(peer.UsageError):
            result.update(step=self.callback.swarm.step, participants=self.callback.swarm.participants)
        model.load_state_dict(model.state_dict())  # raises if the peer is still joined
        return result | {name: getattr(self, name) for name in ("batches", "rates", "losses", "judged")}


def decay(step):
    return 1 / (1 + step / 10)


def fit_lightning(
    steps=-1, epochs=None, accumulate=1, bf16=False, order="shuffled", events=None, pause=0.0, resume=None,
    again=None, save_every=None, early_stopping=False, settings=None,
    interval="step", optimizers=1, manual=False, package="lightning", **trainer_options,
):  # fmt: skip
    library = {"lightning": lightning.pytorch, "pytorch_lightning": pytorch_lightning}[package]
    library.seed_everything(0, workers=True)
    callback = LightningCallback(run="test", **settings or {})
    witness = Witness(callback, events or {}, pause)

    class Module(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = mlp()
            self.automatic_optimization = not manual

        def on_train_batch_start(self, batch, index):
            witness.before_batch(self.optimizers())

        def training_step(self, batch):
            loss = (self.layers(batch["x"])[:, 0].float() - batch["labels"]).square().mean()
            witness.in_batch(batch["index"], loss)
            self.trainer.should_stop |= witness.stop
            if manual:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
                self.lr_schedulers().step()
            return loss

        def validation_step(self, batch):
            witness.judged.append(fingerprint(self.state_dict()))
            self.log("score", float(len(witness.judged)), batch_size=1)  # worse each time

        def configure_optimizers(self):
            made = [torch.optim.Adam(self.parameters(), lr=RATE) for _ in range(optimizers)]
            return made, [{"scheduler": LambdaLR(made[0], decay), "interval": interval}]

    saver = library.callbacks.ModelCheckpoint(
        ".", save_last=True, save_top_k=-1, every_n_train_steps=save_every
    )
    stoppers = [library.callbacks.EarlyStopping("score", patience=1)] if early_stopping else []
    trainer = library.Trainer(
        max_steps=steps, max_epochs=epochs, accumulate_grad_batches=accumulate, accelerator="cpu",
        precision="bf16-mixed" if bf16 else 32, callbacks=[saver, *stoppers, callback], logger=False,
        enable_progress_bar=False, enable_model_summary=False, num_sanity_val_steps=0, **trainer_options,
    )  # fmt: skip
    loader = {
        "shuffled": lambda: DataLoader(samples(), BATCH, shuffle=True, generator=torch.Generator()),
        "sequential": lambda: DataLoader(samples(), BATCH),
        "stream": lambda: DataLoader(Stream(), BATCH, num_workers=1, persistent_workers=True),
    }[order]()
    model = Module()

    def fit():
        trainer.fit(model, loader, DataLoader(samples(BATCH), BATCH), ckpt_path=resume)
        if again:
            trainer.fit_loop.epoch_loop.max_steps = again
            trainer.fit(model, loader)

    result = witness.watch(fit, model)
    saves = {torch.load(path)["global_step"]: path.resolve() for path in sorted(Path().glob("epoch*.ckpt"))}
    last = Path("last.ckpt")
    return result | {
        "trainer_step": trainer.global_step,
        "epoch": trainer.current_epoch,
        "limits": (trainer.max_epochs, trainer.min_steps),
        "saves": saves,
        "last_save": fingerprint(torch.load(last)["state_dict"]) if last.exists() else None,
        "order_after": [int(batch["index"][0]) for batch in loader],
    }


def fit_transformers(
    steps=-1, epochs=3, accumulate=1, bf16=False, order="shuffled", events=None, pause=0.0, resume=None,
    again=None, save_every=500, early_stopping=False, settings=None,
    held_out=0, overflow=False, **arguments,
):  # fmt: skip
    callback = TransformersCallback(run="test", **settings or {})
    witness = Witness(callback, events or {}, pause)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = mlp()

        def forward(self, index, x, labels):
            loss = (self.layers(x)[:, 0].float() - labels).square().mean()
            if self.training:
                witness.before_batch(trainer.optimizer)
                witness.in_batch(index, loss)
                return {"loss": loss * (torch.inf if overflow and len(witness.batches) == 3 else 1)}
            witness.judged.append(fingerprint(self.state_dict()))
            return {"loss": torch.tensor(float(len(witness.judged) + held_out))}  # worse each time

    class Stopper(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= witness.stop

    class Trainer(transformers.Trainer):
        def create_scheduler(self, num_training_steps, optimizer=None):
            self.lr_scheduler = LambdaLR(self.optimizer, decay)  # on Accelerate's wrapper, as is the default

    if early_stopping:
        arguments = {
            "eval_strategy": "epoch",
            "save_strategy": "epoch",
            "metric_for_best_model": "loss",
            **arguments,
        }
    args = transformers.TrainingArguments(
        ".", max_steps=steps, num_train_epochs=epochs, gradient_accumulation_steps=accumulate, bf16=bf16,
        per_device_train_batch_size=BATCH, learning_rate=RATE, save_steps=save_every, use_cpu=True,
        train_sampling_strategy="sequential" if order == "sequential" else "random", disable_tqdm=True,
        dataloader_num_workers=int(order == "stream"), prediction_loss_only=True, **arguments,
    )  # fmt: skip
    trainer = Trainer(
        model=Model(),
        args=args,
        train_dataset=Stream() if order == "stream" else samples(),
        eval_dataset=samples(BATCH),
        callbacks=[transformers.EarlyStoppingCallback()] if early_stopping else [],
    )
    trainer.add_callback(callback)
    trainer.add_callback(Stopper())
    if overflow:  # what fp16 sets up on a GPU
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")

    def fit():
        trainer.train(resume_from_checkpoint=resume and str(resume))
        if again:
            trainer.args.max_steps = again
            trainer.train()

    result = witness.watch(fit, trainer.model)
    folders = [path.parent for path in Path().glob("checkpoint-*/model.safetensors")]
    saves = {int(path.name.split("-")[1]): path.resolve() for path in folders}
    return result | {
        "trainer_step": trainer.state.global_step,
        "epoch": trainer.state.epoch,
        "history": trainer.state.log_history,
        "saves": saves,
        "last_save": fingerprint(load_file(saves[max(saves)] / "model.safetensors")) if saves else None,
    }


def as_rank(fit, rank, **options):
    """One of a site's two ranks, as `torchrun` starts them."""
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    places = {"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update({name: str(value) for name, value in (ranks | places).items()})
    store = Path("../store").resolve().as_uri()
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    own = {"fit_lightning": {"strategy": "ddp", "devices": 2}, "fit_transformers": {"ddp_backend": "gloo"}}
    return globals()[fit](**options, **own[fit])


def example(name, arguments=()):
    sys.argv = [name, *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return printed.getvalue().splitlines()


def fetch_base():
    """Why the model cannot be had, if it cannot."""
    try:
        transformers.AutoTokenizer.from_pretrained(LORA["BASE"])
        distilgpt2()
    except OSError as error:
        return [str(error).splitlines()[0]]
    return []


def distilgpt2():
    return transformers.AutoModelForCausalLM.from_pretrained(LORA["BASE"])


def export_and_judge(state_dir, length, held_out):
    """Held-out losses before and after, with the weights that `peer export` writes."""
    batch = torch.stack(
        [row["input_ids"] for row in LORA["split"](LORA["read_text"](None), length, held_out)[1]]
    )

    def loss(model):
        with torch.no_grad():
            return model.eval()(batch, labels=batch).loss.item()

    def export(source, name):
        finished = command("export", source, "-o", name)
        assert finished.returncode == 0, finished.stderr
        return load_file(name)

    adapter = export(state_dir, "adapter.safetensors")
    served = LORA["adapted"](distilgpt2())
    with peer.join(served, torch.optim.AdamW(served.parameters()), run="lora", state_dir=state_dir) as swarm:
        whole = export(swarm.address, "model.safetensors")
    assert adapter and all(torch.equal(whole[name], tensor) for name, tensor in adapter.items())

    base = distilgpt2()
    before = loss(base)
    model = LORA["adapted"](base)
    model.load_state_dict(whole)
    model.merge_and_unload().save_pretrained("merged")
    after = loss(transformers.AutoModelForCausalLM.from_pretrained("merged"))
    for path in ("model.safetensors", "merged/model.safetensors"):
        Path(path).unlink()  # 800 MB
    return before, after


def lora_cost(base, rank, steps, settings):
    """Bytes of the base, the adapter, the traffic, and the peak of memory that being a peer adds."""
    torch.manual_seed(os.getpid())  # adapters differ, so one peer downloads the other's
    if base == "small":  # the same attention layers, and so the same adapter
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = transformers.GPT2LMHeadModel(
                transformers.GPT2Config(n_layer=6, n_inner=8, vocab_size=256)
            )
    else:
        model = distilgpt2()
    base_bytes = sum(weight.nbytes for weight in model.parameters())
    model = LORA["adapted"](model, rank)
    adapter = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(adapter, lr=1e-4)
    # One real gradient serves every step, so that activations stay out of the peak.
    tokens = torch.randint(256, (1, 8))
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    for weight in model.parameters():
        weight.sum()  # the base is mapped from its file, and counts once it is read
    warm = mlp()  # gRPC and its threads cost the same for any model
    peer.join(warm, torch.optim.SGD(warm.parameters()), run="warm").finish()

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    resident = psutil.Process().memory_info().rss
    with peer.join(model, optimizer, run="cost", steps=steps, max_local_steps=1, **settings) as swarm:
        while not swarm.done:
            optimizer.step()
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return {
        "base": base_bytes,
        "adapter": sum(weight.nbytes for weight in adapter),
        "sent": swarm.status()["bytes_sent"],
        "memory": peak - resident,
        "participants": swarm.participants,
    }
