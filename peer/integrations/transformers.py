"""`Trainer(callbacks=[PeerCallback(run="cats")])` makes a Transformers trainer a peer.

A callback is not told of exceptions, and cannot add the passes that a fast peer needs. So this one also
stands in for the trainer's `_run_epoch`, and calls the real one until the run is over.
"""

import contextlib
import inspect
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
from accelerate.scheduler import AcceleratedScheduler  # type: ignore[import-untyped]
from transformers import DefaultFlowCallback, Trainer, TrainerCallback

from peer.errors import UsageError
from peer.integrations.common import TrainerPeer, follows_the_run, next_step


class PeerCallback(TrainerPeer, TrainerCallback):
    """Takes the settings of `peer.join`. The model, optimizer, scheduler and length are the trainer's."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = _calling_trainer()
        trainer._run_epoch = partial(self._train, trainer)

    def on_log(self, args: Any, state: Any, control: Any, **keywords: Any) -> None:
        if self._joined:
            for name in ("loss", "eval_loss"):
                self._show(name, keywords["logs"].get(name))

    def _train(self, trainer: Any, **epoch: Any) -> None:
        del trainer._run_epoch
        try:
            self._begin(trainer, epoch["train_dataloader"])
            with _RunFlow(self, trainer, epoch["num_update_steps_per_epoch"]).in_charge():
                self._run_epochs(trainer, epoch)
            if self._joined:
                self._finish(stop_others=True)
                trainer.state.global_step = self.swarm.step
                if trainer.args.save_strategy in ("steps", "epoch"):
                    trainer._save_checkpoint(epoch["model"], epoch["trial"])
                    trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        finally:
            self._leave()
        trainer.control.should_training_stop = True

    def _begin(self, trainer: Any, loader: object) -> None:
        optimizer, scheduler, state = trainer.optimizer, trainer.lr_scheduler, trainer.state
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        while isinstance(scheduler, AcceleratedScheduler):
            scheduler = scheduler.scheduler
        with contextlib.ExitStack() as stack:
            if not follows_the_run(scheduler):
                scheduler = None
            elif isinstance(scheduler.optimizer, AcceleratedOptimizer):
                stack.enter_context(_replaced(scheduler, optimizer=optimizer))
            self._join(trainer.model, optimizer, scheduler, 1, state.max_steps, state.global_step)
        self._shuffler.reorder(loader)
        state.global_step = trainer._globalstep_last_logged = trainer._initial_global_step = self.swarm.step

    def _run_epochs(self, trainer: Any, epoch: dict[str, Any]) -> None:
        if self._is_over():
            return
        for number in itertools.count(epoch["epoch"]):
            trainer._run_epoch(**{**epoch, "epoch": number})
            if trainer.control.should_training_stop:
                return
            trainer.control = trainer.callback_handler.on_epoch_begin(
                trainer.args, trainer.state, trainer.control
            )


class _RunFlow(DefaultFlowCallback):
    """Times logging, evaluating, saving and the end by the run's step."""

    def __init__(self, peer: PeerCallback, trainer: Any, epoch_steps: int) -> None:
        self._peer = peer
        self._swarm = peer.swarm
        self._trainer = trainer
        self._epoch_steps = epoch_steps
        self._shown: int = trainer.state.global_step
        self._own_steps = 0  # since `_shown` last moved
        self._loss_before = trainer._tr_loss.clone()
        self._pooling = False
        args, state = trainer.args, trainer.state
        # Peers that pick a best model must judge the same weights by the same figure.
        self._judged = args.metric_for_best_model if args.eval_strategy != "no" else None
        self._intervals = [
            {"steps": steps, "epoch": epoch_steps}.get(strategy.value, 0)
            for strategy, steps in (
                (args.eval_strategy, state.eval_steps),
                (args.save_strategy, state.save_steps),
            )
        ]

    @contextlib.contextmanager
    def in_charge(self) -> Iterator[None]:
        trainer, callbacks = self._trainer, self._trainer.callback_handler.callbacks
        usual = next((each for each in callbacks if isinstance(each, DefaultFlowCallback)), None)
        if usual is None:
            raise UsageError("PeerCallback needs the trainer's DefaultFlowCallback, which has been removed")
        callbacks[callbacks.index(usual)] = self
        try:
            with _replaced(
                trainer,
                evaluation_loop=partial(self._evaluate, trainer.evaluation_loop),
                _load_rng_state=lambda _: None,  # peers may have resumed from one checkpoint
            ):
                yield
        finally:
            callbacks[callbacks.index(self)] = usual

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._own_steps == 0:
            self._loss_before.copy_(self._trainer._tr_loss)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        swarm, before = self._swarm, self._shown
        over = self._peer._is_over()
        if over and not self._judged:
            self._peer._finish(stop_others=True)  # before the last evaluation and save
            self._shown = swarm.step
        else:
            self._shown = next_step(before, swarm.step, self._intervals, every_multiple=bool(self._judged))
        state.global_step, state.epoch = self._shown, self._shown / self._epoch_steps
        self._own_steps += 1
        ends_here = over and (self._shown == swarm.step or swarm.step < state.max_steps)
        if self._shown > before:
            self._spread_loss(self._shown - before)
            self._decide(args, state, control, before)
        if ends_here:
            control.should_training_stop = True
            if not self._judged:
                control.should_save |= args.save_strategy in ("steps", "epoch")
        if self._judged and control.should_evaluate:
            self._meet(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """This peer's own passes time nothing."""

    def _decide(self, args: Any, state: Any, control: Any, before: int) -> None:
        step = state.global_step
        super().on_step_end(args, state, control)
        if step // self._epoch_steps > before // self._epoch_steps or step >= state.max_steps:
            super().on_epoch_end(args, state, control)
        if args.logging_strategy == "steps" and step // state.logging_steps > before // state.logging_steps:
            control.should_log = True

    def _spread_loss(self, run_steps: int) -> None:
        """The trainer divides its sum of losses by the run's steps, where this peer took its own."""
        if run_steps != self._own_steps:
            total = self._trainer._tr_loss
            total.copy_(self._loss_before.lerp(total, run_steps / self._own_steps))
        self._own_steps = 0

    def _meet(self, control: Any) -> None:
        # Of n, the first multiple is n: this ties the calls to one step of the run.
        control.should_evaluate = self._pooling = self._swarm.every(self._shown)
        if self._pooling:
            with self._swarm.synced():
                pass  # the weights stay so until the next step

    def _evaluate(self, loop: Any, *arguments: Any, **keywords: Any) -> Any:
        output = loop(*arguments, **keywords)
        name = f"eval_{(self._judged or '').removeprefix('eval_')}"
        if self._pooling and name in output.metrics:
            self._pooling = False
            mean = self._swarm.average(float(output.metrics[name]), weight=output.num_samples)
            output.metrics[name] = float(mean)
        return output


def _calling_trainer() -> Any:
    """Callbacks are not handed their trainer."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    trainer = frame and frame.f_locals["self"]
    if not hasattr(trainer, "_run_epoch"):
        raise UsageError("PeerCallback needs the Trainer of transformers 5.3 or later")
    return trainer


@contextlib.contextmanager
def _replaced(holder: object, **attributes: object) -> Iterator[None]:
    fields = vars(holder)
    own = {name: fields[name] for name in attributes if name in fields}
    fields.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del fields[name]
        fields.update(own)
