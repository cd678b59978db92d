"""Hooks that last as long as a peer is joined."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from peer.errors import UsageError

# By identity, so that a copy of the model, which carries the hook along, is free to load.
_joined: set[int] = set()


def _refuse_load(module: nn.Module, *_: object) -> None:
    if id(module) in _joined:
        raise UsageError(
            "load_state_dict on a joined model would be averaged away: load before join, or after the block"
        )


@contextlib.contextmanager
def sole_owner(model: nn.Module) -> Iterator[None]:
    modules = [
        module for module in model.modules() if any(weight.requires_grad for weight in module.parameters())
    ]
    if any(id(module) in _joined for module in modules):
        raise UsageError("this model is already in a swarm: call finish() or leave() on that one first")
    hooks = [module._register_load_state_dict_pre_hook(_refuse_load, with_module=True) for module in modules]
    _joined.update(map(id, modules))
    try:
        yield
    finally:
        _joined.difference_update(map(id, modules))
        for hook in hooks:
            hook.remove()


@contextlib.contextmanager
def around_steps(
    optimizer: Optimizer, before: Callable[[], object], after: Callable[[], None]
) -> Iterator[None]:
    """Call `before` once a step's gradient is ready, and `after` once its update is made."""

    def before_step(
        _: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if closure := arguments[1] if len(arguments) > 1 else keywords.get("closure"):
            with torch.enable_grad():
                first = [closure()]
            # The optimizer's first call gets that result; only a line search calls again.
            arguments = arguments[:1]
            keywords = {**keywords, "closure": lambda: first.pop() if first else closure()}
        before()
        return arguments, keywords

    with optimizer.register_step_pre_hook(before_step), optimizer.register_step_post_hook(lambda *_: after()):
        yield


@contextlib.contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into SystemExit, so that a checkpoint is written. A handler of the user's own stands."""
    process = os.getpid()

    def on_sigterm(*_: object) -> None:
        if os.getpid() != process:  # a forked child must not unwind through its parent's blocks
            os._exit(128 + signal.SIGTERM)
        raise SystemExit(128 + signal.SIGTERM)

    def on_main_thread() -> bool:
        return threading.current_thread() is threading.main_thread()

    if on_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, on_sigterm)
    try:
        yield
    finally:
        if on_main_thread() and signal.getsignal(signal.SIGTERM) is on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
