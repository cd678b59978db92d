"""This peer's share of the machine: a device, and some of the cores."""

import os
from collections.abc import Iterable

import torch
from torch import nn

from peer.address import parse_address
from peer.errors import UsageError
from peer.network.interfaces import interfaces
from peer.training.swarm import Swarm


def choose_device(name: str, place: int = 0) -> str:
    """Under `auto` and `cuda`, peers with different places take a machine's GPUs in turn."""
    if name in ("auto", "cuda") and torch.cuda.is_available():
        name = f"cuda:{place % torch.cuda.device_count()}"
    elif name == "auto":
        return "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        torch.zeros(1, device=name).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise UsageError(f"--device: cannot use {name!r}: {str(error).splitlines()[0][:200]}") from None
    if name.startswith("cuda:"):
        torch.cuda.set_device(name)  # or every peer would also hold memory on the first GPU
    return name


def check_device(name: str, model: nn.Module) -> None:
    if name != "auto" and all(w.device.type != torch.device(name).type for w in model.parameters()):
        raise UsageError(f"--device: the task did not put its model on {name}")


class Cores:
    """Keeps torch's threads to an equal part of the cores, as the run's peers on this host come and go."""

    def __init__(self, swarm: Swarm) -> None:
        self._swarm = swarm
        self._most = torch.get_num_threads()
        self._members: list[str] = []

    def share(self) -> None:
        if self._most == 1 or "OMP_NUM_THREADS" in os.environ or self._members == self._swarm.members:
            return
        self._members = self._swarm.members
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        others = (member for member in self._swarm.status()["members"] if member["name"] != self._swarm.name)
        here = 1 + _count_local(member["address"] for member in others if member["address"])
        torch.set_num_threads(max(min(cores // here, self._most), 1))


def _count_local(addresses: Iterable[str]) -> int:
    own = {"localhost", *(host for interface in interfaces() for host in interface)}
    return sum(parse_address(address).host in own for address in addresses)
