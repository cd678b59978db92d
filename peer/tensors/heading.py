"""Where Adam's momentum is about to carry the weights.

A correction that is worked out from where the weights were lands out of phase with their swings, and feeds
them. One from where they are heading damps them. Adam's step is bounded, so a bad forecast does little
harm; SGD's is not, and a forecast can make a stiff problem diverge, so other optimizers get none.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from peer.tensors.devices import to_device
from peer.tensors.replica import Replica, stretch

SMALLEST_TENSOR = 1024  # values; smaller ones would be most of the cost and little of the gain


class Heading:
    def __init__(self, replica: Replica, optimizer: Optimizer, weights: Mapping[str, Tensor]) -> None:
        """`weights` are the optimizer's own tensors, by their names in the replica."""
        self._replica = replica
        self._optimizer = optimizer
        self._rates: list[Any] = []
        self._watched: dict[str, int] = {}
        groups = optimizer.param_groups if isinstance(optimizer, Adam | AdamW) else []
        group_of = {id(weight): at for at, group in enumerate(groups) for weight in group["params"]}
        self._weights = {
            name: (weight, group_of[id(weight)])
            for name, weight in weights.items()
            if id(weight) in group_of and weight.numel() >= SMALLEST_TENSOR and not weight.is_complex()
        }

    def note_rates(self) -> None:
        """On the training thread, while the rates are those of the step that is being taken."""
        if self._weights:
            self._rates = [group["lr"] for group in self._optimizer.param_groups]

    def carry(self, values: Tensor, start: int, steps: float) -> None:
        """Move a copy of a range of the weights as so many steps would, if no gradient were added."""
        if steps and self._rates:
            for name, first, last, at in self._replica.tensors_within(start, start + values.shape[0]):
                if name in self._weights:
                    self._carry(name, values[at : at + last - first], first, steps)

    def _carry(self, name: str, values: Tensor, first: int, steps: float) -> None:
        weight, place = self._weights[name]
        group, state = self._optimizer.param_groups[place], self._optimizer.state.get(weight, {})
        mean, square = state.get("exp_avg"), state.get("max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq")
        if type(mean) is not Tensor or type(square) is not Tensor:
            return  # it has had no gradient yet, or its moments are spread over a site's ranks
        if self._watched.get(name) != square.data_ptr():
            self._watched[name] = square.data_ptr()
            self._replica.lane.watch(mean)
            self._replica.lane.watch(square)
        if not (taken := float(state["step"])):
            return
        beta, square_beta = map(float, group["betas"])
        warmth = math.sqrt(1 - square_beta**taken)
        unbias, coast = warmth / (1 - beta**taken), beta * (1 - beta**steps) / (1 - beta)
        spread = _like(values, square, first).sqrt().add_(group["eps"] * warmth)
        # Clamped, because the trainer may be between writing the one moment and the other.
        step = torch.div(_like(values, mean, first), spread, out=spread).clamp_(-1 / unbias, 1 / unbias)
        values.sub_(step, alpha=float(self._rates[place]) * unbias * coast)


def _like(values: Tensor, moment: Tensor, first: int) -> Tensor:
    part = to_device(stretch(moment, first, first + values.shape[0]), values.device)
    return part if part.dtype == values.dtype else part.to(values.dtype)
