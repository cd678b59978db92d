"""A trainee's model as an `Algorithm` sees it."""

import torch
from torch import Tensor

from peer.algorithms.base import Parameter
from peer.tensors.raw import real
from peer.training.trainee import Trainee


class TraineeSeat:
    def __init__(self, trainee: Trainee) -> None:
        self._replica = replica = trainee.replica
        self._trainee = trainee
        self.size, self.statistics_size = replica.size, replica.statistics_size
        self.device: torch.device = replica.device
        self._places = replica.manifest.places()
        self.lock = replica.lock

    @property
    def share(self) -> float:
        return self._trainee.census.share

    @property
    def weights(self) -> Tensor:
        return self._replica.read(0, self.size + self.statistics_size)

    @weights.setter
    def weights(self, values: Tensor) -> None:
        self._replica.write(values)

    @property
    def gradient(self) -> Tensor:
        gradient, scale = self._replica.read_gradient(), self._loss_scale()
        return gradient if scale is None else gradient.div_(scale)

    @gradient.setter
    def gradient(self, values: Tensor) -> None:
        scale = self._loss_scale()
        self._replica.write_gradient(values if scale is None else values * scale)

    @property
    def parameters(self) -> list[Parameter]:
        groups, found = self._trainee.groups(), []
        for name, weight in self._replica.manifest.weights.items():
            lr, decay = (float(groups.get(name, {}).get(key) or 0) for key in ("lr", "weight_decay"))
            found.append(Parameter(self._places[name], real(weight).shape, lr, decay))
        return found

    def read(self, part: slice) -> Tensor:
        return self._replica.read(part.start, part.stop)

    def add(self, start: int, values: Tensor, factor: float) -> None:
        self._replica.correct(start, values, factor)

    def _loss_scale(self) -> Tensor | None:
        """A GradScaler leaves the unscaling to a fused optimizer."""
        scale: Tensor | None = getattr(self._trainee.optimizer, "grad_scale", None)
        return None if scale is None else scale.to(self.device)
