"""An optimizer's state by parameter name. The script's own hyperparameters always stand."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def kind(optimizer: Optimizer) -> str:
    """Equal for optimizers that keep the same state."""
    groups = optimizer.param_groups
    switches = [
        name for name in ("amsgrad", "centered", "momentum") if any(group.get(name) for group in groups)
    ]
    return " ".join([type(optimizer).__name__, *switches])


def per_weight(optimizer: Optimizer) -> int:
    """How many tensors the optimizer keeps for a weight. No step may be open."""
    kept = optimizer.state.values()
    return max(
        (sum(isinstance(value, Tensor) and value.dim() > 0 for value in own.values()) for own in kept),
        default=0,
    )


def hyperparameters(optimizer: Optimizer) -> dict[str, str]:
    groups = optimizer.param_groups
    return {
        name if len(groups) == 1 else f"{name} of group {index}": str(value)
        for index, group in enumerate(groups)
        for name, value in group.items()
        if name not in ("params", "param_names", "foreach", "fused", "capturable")
    }


def groups(optimizer: Optimizer, weights: Mapping[str, Tensor]) -> dict[str, dict[str, Any]]:
    group_of = {id(weight): group for group in optimizer.param_groups for weight in group["params"]}
    return {name: group_of[id(weight)] for name, weight in weights.items() if id(weight) in group_of}


def export(optimizer: Optimizer, weights: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: optimizer.state[weight] for name, weight in weights.items() if weight in optimizer.state}


def restore(optimizer: Optimizer, weights: Mapping[str, Tensor], moments: Mapping[str, Any]) -> None:
    names = {id(weight): name for name, weight in weights.items()}
    groups = optimizer.param_groups
    order = [names.get(id(weight), "") for group in groups for weight in group["params"]]
    own = optimizer.state_dict()
    own["state"] = {position: moments[name] for position, name in enumerate(order) if name in moments}
    optimizer.load_state_dict(own)  # it moves and casts each tensor as this optimizer needs
    optimizer.param_groups = groups  # loading copies them, and the script may hold the originals


class UpdateScale:
    """Scales one step's update, through the learning rate, and leaves no trace afterwards.

    A scale of 0 hides the gradients instead, so that the optimizer does no work and keeps no moments.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._saved: list[tuple[dict[str, Any], Any]] = []
        self._hidden: list[tuple[Tensor, Tensor | None]] = []

    def apply(self, scale: float) -> None:
        self.undo()
        if scale == 0:
            self._hidden = [(w, w.grad) for group in self._optimizer.param_groups for w in group["params"]]
            for weight, _ in self._hidden:
                weight.grad = None
        elif scale != 1:
            self._saved = [
                (group, group["lr"]) for group in self._optimizer.param_groups if group.get("lr") is not None
            ]
            for group, rate in self._saved:
                group["lr"] = rate * scale

    def undo(self) -> None:
        for group, rate in self._saved:
            group["lr"] = rate
        for weight, gradient in self._hidden:
            weight.grad = gradient
        self._saved, self._hidden = [], []
