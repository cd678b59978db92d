"""A peer's state as tensors plus JSON, for joiners and for checkpoints. Nothing is pickled."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from peer.errors import PeerError, UsageError
from peer.tensors.raw import dtype_name, real

ALIGNMENT = 64
MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@dataclass
class State:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)

    def put(self, key: str, value: object) -> None:
        """Store a tree of containers, numbers, strings and tensors. Tensors are not copied."""
        self.facts[key] = self._encode(key, value)

    def get(self, key: str) -> Any:
        return self._decode(self.facts[key])

    def pack(self) -> memoryview:
        """Copy everything into one buffer: the header's length, the header, then each tensor."""
        table = {
            name: [dtype_name(tensor.dtype), list(tensor.shape)] for name, tensor in self.tensors.items()
        }
        header = json.dumps({"facts": self.facts, "tensors": table}).encode()
        size = _aligned(8 + len(header)) + sum(_aligned(tensor.nbytes) for tensor in self.tensors.values())
        buffer = np.zeros(size, np.uint8).data
        buffer[: 8 + len(header)] = len(header).to_bytes(8, "little") + header
        for name, place in State.unpack(buffer).tensors.items():
            place.copy_(self.tensors[name])
        return buffer

    @staticmethod
    def unpack(buffer: memoryview) -> "State":
        """The tensors are views of `buffer`."""
        try:
            at = 8 + int.from_bytes(buffer[:8], "little")
            header = json.loads(bytes(buffer[8:at]))
            state = State(facts=dict(header["facts"]))
            for name, (type_name, shape) in header["tensors"].items():
                at, dtype, count = _aligned(at), getattr(torch, type_name), math.prod(shape)
                flat = (
                    torch.frombuffer(buffer, dtype=dtype, count=count, offset=at)
                    if count
                    else torch.empty(0, dtype=dtype)
                )
                state.tensors[name] = flat.view(shape)
                at += flat.nbytes
        except MALFORMED as error:
            raise PeerError(f"the state is malformed: {error}") from None
        return state

    def _encode(self, path: str, value: object) -> object:
        if isinstance(value, Tensor):
            self.tensors[path] = real(value.to_dense() if value.is_sparse else value)
            return {"complex" if value.is_complex() else "tensor": path}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return {"array": [value.dtype.str, list(value.shape), value.tobytes().hex()]}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, Mapping):
            return {
                "dict": [
                    [self._encode(f"{path}/key{at}", key), self._encode(f"{path}/{at}", item)]
                    for at, (key, item) in enumerate(value.items())
                ]
            }
        for container in (list, tuple, set):
            if isinstance(value, container):
                return {
                    container.__name__: [self._encode(f"{path}/{at}", item) for at, item in enumerate(value)]
                }
        raise UsageError(
            f"{path.partition('/')[0]} holds a {type(value).__name__}, which cannot be stored: "
            "state may hold tensors, arrays, numbers, strings and containers of them"
        )

    def _decode(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind in ("tensor", "complex"):
            tensor = self.tensors[content].clone()
            return torch.view_as_complex(tensor) if kind == "complex" else tensor
        if kind == "array":
            return np.frombuffer(bytearray.fromhex(content[2]), content[0]).reshape(content[1])[()]
        if kind == "bytes":
            return bytes.fromhex(content)
        if kind == "dict":
            return {self._decode(key): self._decode(item) for key, item in content}
        return {"list": list, "tuple": tuple, "set": set}[kind](map(self._decode, content))


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
