"""`Trainer(callbacks=[PeerCallback(run="cats")])` makes a Lightning trainer a peer."""

import contextlib
import math
import signal
import threading
from collections.abc import Iterator, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from peer.errors import UsageError
from peer.integrations.common import TrainerPeer, follows_the_run, next_step
from peer.text import log
from peer.training.guards import exit_on_sigterm

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    # Lightning ships under two names, and each accepts only its own callbacks.
    _NAMES = [name for name in ("lightning", "pytorch_lightning") if find_spec(name)] or ["lightning"]
    Callback = type("Callback", tuple(import_module(name).Callback for name in _NAMES), {})


class PeerCallback(TrainerPeer, Callback):
    """Takes the settings of `peer.join`. The model, optimizer, scheduler and length are the trainer's."""

    _limits: tuple[int | None, ...] | None = None  # the script's own, while a fit runs

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if len(trainer.optimizers) != 1:
            raise UsageError(
                f"PeerCallback needs one optimizer, and configure_optimizers gave {len(trainer.optimizers)}: "
                "use one with several parameter groups"
            )
        self._limits = (trainer.max_epochs, trainer.min_steps, trainer.min_epochs)
        self._epochs = trainer.max_epochs if trainer.max_epochs != -1 else None
        self._epoch_steps = _steps_in_epoch(trainer)
        lengths = [trainer.max_steps, (self._epochs or 0) * (self._epoch_steps or 0)]
        length = min((length for length in lengths if length > 0), default=None)
        scheduler, every = _scheduler(trainer, self._epoch_steps)
        with _ended_by_sigterm():
            self._join(pl_module, trainer.optimizers[0], scheduler, every, length, trainer.global_step)
        trainer.fit_loop.epoch_loop._batches_that_stepped += self.swarm.step - trainer.global_step  # loggers'
        self._set_step(trainer, self.swarm.step)
        self._loaders_are_fresh = True
        if self._is_over():
            self._end(trainer)
        else:
            self._reorder(trainer, restart=True)

    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if not self._joined:
            return
        if self._epoch_steps:
            trainer.fit_loop.max_epochs = self._epochs or -1
            self._set_epoch(trainer, round(self.swarm.step / self._epoch_steps))
        if not self._loaders_are_fresh:
            self._reorder(trainer, restart=False)
            if trainer.current_epoch == 0:  # Lightning takes it for the first, whose iterator is ready
                iter(_fetcher(trainer))

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._loaders_are_fresh = False
        if not self._joined or trainer.global_step == self._shown:  # gradients are accumulating
            return
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None and trainer.accumulate_grad_batches > 1:
            loss = loss * trainer.accumulate_grad_batches  # Lightning has divided it
        self._show("loss", loss)
        intervals = [getattr(saver, "_every_n_train_steps", 0) for saver in trainer.checkpoint_callbacks]
        self._set_step(trainer, next_step(self._shown, self.swarm.step, intervals))
        if trainer.received_sigterm and self._is_over():
            raise SystemExit(128 + signal.SIGTERM)
        if self._is_over():
            self._end(trainer)  # before the last validation and save, so that they see the final model
            if self._epoch_steps:
                self._set_epoch(trainer, (self.swarm.step - 1) // self._epoch_steps)

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._joined and self._epochs and self._epoch_steps:
            trainer.fit_loop.max_epochs = self._epochs + 1  # a fast peer makes more passes than the run

    def on_save_checkpoint(
        self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]
    ) -> None:
        if not (self._joined and self._epochs and self._epoch_steps):
            return
        progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_progress")
        if progress and progress["current"]["processed"] >= self._epochs:
            # The run is not over, but Lightning would skip a fit that resumes from here.
            for counts in progress.values():
                counts.update({name: count - 1 for name, count in counts.items()})

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._limits is None:
            return
        if self._joined and _is_out_of_time(trainer):
            self._leave()
        else:
            if self._joined:
                self._end(trainer)
            _save_final_model(trainer)
        self._restore_limits(trainer)

    def on_exception(
        self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException
    ) -> None:
        if self._joined and trainer.received_sigterm and isinstance(exception, SystemExit):
            exception.code = exception.code or 128 + signal.SIGTERM  # Lightning's own reads as success
        self._leave()
        self._restore_limits(trainer)

    def _end(self, trainer: "Trainer") -> None:
        with _ended_by_sigterm():
            # With no length in steps, a peer that has made its passes lets the others make theirs.
            self._finish(stop_others=trainer.should_stop or self._is_over())
        self._set_step(trainer, self.swarm.step)
        trainer.should_stop = True
        trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
        for saver in _savers(trainer):
            saver._last_global_step_saved = -1  # what it saved at this step was not the final model

    def _restore_limits(self, trainer: "Trainer") -> None:
        if self._limits:
            fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
            fit.max_epochs, epoch.min_steps, fit.min_epochs = self._limits
            self._limits = None

    def _set_step(self, trainer: "Trainer", step: int) -> None:
        loop = trainer.fit_loop.epoch_loop
        if trainer.lightning_module.automatic_optimization:
            loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
        else:
            loop.manual_optimization.optim_step_progress.total.completed = step
        self._shown = step

    def _set_epoch(self, trainer: "Trainer", epoch: int) -> None:
        epoch = max(min(epoch, self._epochs - 1) if self._epochs else epoch, 0)
        trainer.fit_loop.epoch_progress.increment_by(epoch - trainer.current_epoch)

    def _reorder(self, trainer: "Trainer", restart: bool) -> None:
        fetcher = _fetcher(trainer)
        loaders = fetcher.combined_loader.flattened
        overfitting = trainer.overfit_batches  # type: ignore[attr-defined]
        # Starting again would lose the place of a stateful loader, or a batch of a plain iterator.
        if overfitting or any(hasattr(loader, "state_dict") for loader in loaders):
            return
        for loader in loaders:
            self._shuffler.reorder(loader)
        if restart and all(isinstance(loader, DataLoader) for loader in loaders):
            fetcher.teardown()  # its workers were started with the script's seed
            iter(fetcher)


def _fetcher(trainer: "Trainer") -> Any:
    return trainer.fit_loop._data_fetcher


def _steps_in_epoch(trainer: "Trainer") -> int | None:
    if not trainer.lightning_module.automatic_optimization or math.isinf(trainer.num_training_batches):
        return None
    return math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)


def _scheduler(trainer: "Trainer", epoch_steps: int | None) -> tuple[LRScheduler | None, int | None]:
    """The scheduler that follows the run, and the optimizer steps between two of its steps."""
    if any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs):
        log.warning("ReduceLROnPlateau follows this peer's metric, unless you log swarm.average of it")
    configs: list[Any] = [each for each in trainer.lr_scheduler_configs if follows_the_run(each.scheduler)]
    if not configs:
        return None, None
    if len(configs) > 1:
        raise UsageError(
            f"PeerCallback needs one scheduler, and configure_optimizers gave {len(configs)}: "
            "combine them with SequentialLR or ChainedScheduler"
        )
    by_step = configs[0].interval == "step" or not trainer.lightning_module.automatic_optimization
    unit = 1 if by_step else epoch_steps
    return configs[0].scheduler, unit and unit * configs[0].frequency


def _savers(trainer: "Trainer") -> list[Any]:
    return [saver for saver in trainer.checkpoint_callbacks if hasattr(saver, "_last_global_step_saved")]


def _save_final_model(trainer: "Trainer") -> None:
    for saver in _savers(trainer):
        if saver._last_global_step_saved != trainer.global_step:
            candidates = saver._monitor_candidates(trainer)
            if saver.monitor is None:
                saver._save_topk_checkpoint(trainer, candidates)
            saver._save_last_checkpoint(trainer, candidates)


def _is_out_of_time(trainer: "Trainer") -> bool:
    """`max_time` is this machine's allowance, and says nothing of the run."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    left = [timer.time_remaining() for timer in callbacks if hasattr(timer, "time_remaining")]
    return trainer.strategy.broadcast(any(seconds is not None and seconds <= 0 for seconds in left))


@contextlib.contextmanager
def _ended_by_sigterm() -> Iterator[None]:
    """Lightning acts on SIGTERM after the next batch, and a wait for other peers has none."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.SIG_DFL))
            stack.enter_context(exit_on_sigterm())
        yield
