"""A state in a sixth of the bytes, for a link on which the whole would be stale before it had arrived.

Large float32 tensors go in bfloat16. Adam's first moment stays behind, since a few steps renew it, and
its second goes as the means of its rows and of its columns.
"""

from collections.abc import Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor

from peer.errors import PeerError
from peer.tensors.raw import real
from peer.training.state import MALFORMED, State

SMALLEST_TENSOR = 1024  # values; the small ones, such as a norm's gains, gain nothing and mind rounding most
FACTORED = "exp_avg_sq, factored"


def abridge(state: State, weights: Mapping[str, Tensor], moments: Mapping[str, Mapping[str, Any]]) -> None:
    """Shrink the weights that are in `state`, and add the moments."""
    for name in weights:
        state.tensors[f"model/{name}"] = _halved(state.tensors[f"model/{name}"])
    state.put("optimizer", {name: _abridged(own) for name, own in moments.items()})
    state.facts["abridged"] = True


def fill_out(state: State, weights: Mapping[str, Tensor]) -> None:
    """Give an abridged state the types and shapes of a whole one."""
    if not state.facts.pop("abridged", False):
        return
    try:
        for name, weight in weights.items():
            state.tensors[f"model/{name}"] = state.tensors[f"model/{name}"].to(real(weight).dtype)
        moments = state.get("optimizer")
        for name, own in moments.items():
            if FACTORED in own:
                (rows, columns), shape = own.pop(FACTORED), weights[name].shape
                square = rows.view(shape[0], 1) * columns.view(1, shape[1:].numel())
                own.update(exp_avg=torch.zeros(shape), exp_avg_sq=square.view(shape))
        state.put("optimizer", moments)
    except MALFORMED as error:
        raise PeerError(f"the state is malformed: {error!r}") from None


def _abridged(moments: Mapping[str, Any]) -> dict[str, Any]:
    moments = dict(moments)
    square = moments.get("exp_avg_sq")
    if "exp_avg" in moments and _is_large(square) and square.dim() > 1:
        del moments["exp_avg"], moments["exp_avg_sq"]
        rows, columns = square.flatten(1).mean(1), square.flatten(1).mean(0)
        moments[FACTORED] = (rows, columns / columns.mean().clamp(min=torch.finfo(torch.float32).tiny))
    return {key: _halved(value) for key, value in moments.items()}


def _is_large(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dtype == torch.float32 and value.numel() >= SMALLEST_TENSOR


def _halved(value: Any) -> Any:
    return value.to("cpu", torch.bfloat16) if _is_large(value) else value
