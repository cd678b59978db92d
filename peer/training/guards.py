"""Hooks that last as long as a peer is joined."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from torch import nn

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
