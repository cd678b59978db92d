import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch import nn

from peer.tensors.codecs import BLOCK, CODECS, _rotation
from peer.tensors.manifest import Manifest
from peer.tensors.replica import Replica

CPU = torch.device("cpu")
QUANTISERS = ["int8", "int4", "int2", "int1"]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def encoded(name, values, seed=b"seed"):
    return memoryview(b"".join(CODECS[name].encode(values.clone(), seed)))


def round_trip(name, values, seed=b"seed"):
    return CODECS[name].decode(encoded(name, values, seed), seed, values.dtype, values.device)


def gaussian(count=BLOCK * 2000):
    return torch.randn(count, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "bits", "error"),
    [
        ("none", 32, 0),
        ("bf16", 16, 4e-6),
        ("int8", 8.25, 5e-5),
        ("int4", 4.25, 0.01),
        ("int2", 2.25, 0.125),
        ("int1", 1.25, 0.365),
    ],
)
def test_size_and_squared_error(name, bits, error):
    values = gaussian()
    assert (
        8 * len(encoded(name, values))
        == bits * len(values)
        == 8 * CODECS[name].size(len(values), values.dtype)
    )
    assert (round_trip(name, values) - values).square().sum() <= error * values.square().sum()
    assert not round_trip(name, torch.zeros(BLOCK)).any()


def test_one_bit_carries_a_lone_spike():
    values = torch.zeros(BLOCK)
    values[5] = 3.0
    assert torch.equal(round_trip("int1", values), values)


@given(
    st.sampled_from(QUANTISERS),
    arrays(np.float32, 2 * BLOCK, elements=st.floats(-(2.0**60), 2.0**60, width=32)),
    st.binary(max_size=4),
)
def test_error_feedback_drains_any_values(name, array, seed):
    left = torch.from_numpy(array)
    for turn in range(60):
        left = left - round_trip(name, left, seed + bytes([turn]))
    assert left.abs().max() <= 1e-3 * np.abs(array).max() + 1e-27


@pytest.mark.parametrize("name", QUANTISERS)
def test_decoding_is_exact_arithmetic(name):
    """So no device's order of summation, or fused multiply-add, can change a bit."""
    data, bits, blocks = encoded(name, gaussian(BLOCK * 8)), CODECS[name].bits, 8
    steps = torch.frombuffer(bytearray(data[: 2 * blocks]), dtype=torch.bfloat16).double().numpy()
    packed = np.frombuffer(data[2 * blocks :], np.uint8).astype(np.int64)
    codes = np.concatenate([packed >> shift & (2**bits - 1) for shift in range(0, 8, bits)]).reshape(
        blocks, BLOCK
    )
    whole = (2 * codes - (2**bits - 1)) @ _rotation(b"seed", CPU).long().numpy().T
    decoded = CODECS[name].decode(data, b"seed", torch.float32, CPU)
    assert np.array_equal(decoded.double().numpy(), (whole * steps[:, None] / (2 * BLOCK)).ravel())


@given(st.sampled_from(list(CODECS)), st.data())
def test_any_bytes_of_the_right_size_decode(name, data):
    size = CODECS[name].size(2 * BLOCK, torch.float32)
    payload = memoryview(data.draw(st.binary(min_size=size, max_size=size)))
    assert CODECS[name].decode(payload, b"", torch.float32, CPU).shape == (2 * BLOCK,)


@needs_cuda
@pytest.mark.parametrize("name", list(CODECS))
def test_a_gpu_decodes_the_same_bits(name):
    data = encoded(name, gaussian().cuda())
    on_gpu = CODECS[name].decode(data, b"seed", torch.float32, torch.device("cuda"))
    assert on_gpu.is_cuda and torch.equal(
        on_gpu.cpu(), CODECS[name].decode(data, b"seed", torch.float32, CPU)
    )


def replica_of(model):
    return Replica(Manifest(model, torch.optim.SGD(model.parameters())))


def test_small_corrections_to_bf16_add_up():
    model = nn.ParameterList([torch.ones(3, dtype=torch.bfloat16)])
    replica = replica_of(model)
    for _ in range(1024):
        replica.correct(0, torch.ones(3), 2**-12)  # each far below the spacing of bf16
        replica.land()
    assert model[0].tolist() == [1.25] * 3


def test_a_late_correction_cannot_make_a_variance_negative():
    model = nn.BatchNorm1d(1)
    replica = replica_of(model)
    replica.correct(replica.size, torch.tensor([0.0, -3.0]), 1.0)
    replica.land()
    assert model.running_var.item() > 0
    assert replica.read(replica.size, replica.size + 2).tolist() == [0.0, -2.0]


def test_fragments_follow_logical_order_whatever_the_memory_format():
    model = nn.Conv2d(4, 4, 3, bias=False).to(memory_format=torch.channels_last)
    replica, before = replica_of(model), model.weight.detach().flatten().clone()
    replica.correct(BLOCK, torch.arange(64.0), 1.0)
    replica.land()
    before[BLOCK : 2 * BLOCK] += torch.arange(64.0)
    assert torch.equal(model.weight.flatten(), before) and torch.equal(replica.read(0, 144), before)
