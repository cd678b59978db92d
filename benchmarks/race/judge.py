"""Evaluates the snapshots that a run leaves."""

import json
from bisect import bisect_left
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils import vector_to_parameters

from benchmarks.race.job import text_task


class Judge:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._task = text_task()
        self._task.model.eval()
        self.loss = cache(self._loss)

    def snapshots(self) -> list[str]:
        return sorted(path.stem for path in self._folder.glob("snapshot-*.json"))

    def facts(self, name: str) -> dict[str, Any]:
        return dict(json.loads((self._folder / f"{name}.json").read_text()))

    def crossing(self, target: float) -> dict[str, Any] | None:
        """The facts of the first snapshot at the target, with its time and steps interpolated."""
        names = self.snapshots()
        reached = next((i for i in reversed(range(len(names))[-4:]) if self.loss(names[i]) <= target), None)
        if reached is None:
            return None
        first = bisect_left(names, True, hi=reached, key=lambda name: self.loss(name) <= target)
        facts = self.facts(names[first])
        if first:
            before, above, below = self.facts(names[first - 1]), *map(self.loss, names[first - 1 : first + 1])
            for key in ("at", "steps"):
                facts[key] -= (facts[key] - before[key]) * (target - below) / (above - below)
        return facts

    def _loss(self, name: str, averaged: bool = True) -> float:
        raw = bytearray((self._folder / f"{name}.weights").read_bytes())
        weights, average = torch.frombuffer(raw, dtype=torch.float32).chunk(2)
        with torch.no_grad():
            vector_to_parameters(average if averaged else weights, self._task.model.parameters())
            return float(self._task.evaluate()["loss"])
