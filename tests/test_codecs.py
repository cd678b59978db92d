import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch import nn

from peer.tensors import devices
from peer.tensors.codecs import AUTOMATIC, BLOCK, CODECS
from peer.tensors.manifest import Manifest
from peer.tensors.replica import Replica

CPU = torch.device("cpu")
QUANTISERS = ["int8", "int4", "int2", "int1", "topk"]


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
        ("int8", 8.25, 4e-5),
        ("int4", 4.25, 0.013),
        ("int2", 2.25, 0.125),
        ("int1", 1.25, 0.365),
        ("topk", 0.375, 0.83),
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
    for turn in range(200 if name == "topk" else 60):
        left = left - round_trip(name, left, seed + bytes([turn]))
        if left.abs().max() <= 1e-3 * np.abs(array).max():
            break
    assert left.abs().max() <= 1e-3 * np.abs(array).max() + 1e-27


def decoded_by_the_format(name, data, blocks):
    """In float64, where none of this rounds."""
    raw = np.frombuffer(data, np.uint8).astype(np.int64)
    if name == "topk":
        values, codes = np.zeros((2 * blocks, 32)), raw[blocks:]
        values[range(2 * blocks), codes // 8] = (codes % 8 - 4) * np.repeat(2.0 ** (raw[:blocks] - 127), 2)
        return values.ravel()
    bits, top = CODECS[name].bits, 2 ** CODECS[name].bits - 1
    steps = torch.frombuffer(bytearray(data[: 2 * blocks]), dtype=torch.bfloat16).double().numpy()[:, None]
    codes = raw[2 * blocks :].reshape(blocks, -1, 1) >> np.arange(0, 8, bits) & top
    if bits >= 4:
        return ((codes.astype(np.int8) if bits == 8 else codes - 8).reshape(blocks, BLOCK) * steps).ravel()
    hadamard = np.array([[(-1) ** (i & j).bit_count() for j in range(BLOCK)] for i in range(BLOCK)])
    levels = codes.transpose(0, 2, 1).reshape(blocks, BLOCK) - top / 2
    return (levels @ hadamard * CODECS[name].signs(b"seed", CPU).numpy() * steps / BLOCK).ravel()


@pytest.mark.parametrize("name", QUANTISERS)
def test_decoding_is_exact_arithmetic(name):
    """So no device's order of summation, or fused multiply-add, can change a bit."""
    data = encoded(name, gaussian(BLOCK * 200))
    decoded = CODECS[name].decode(data, b"seed", torch.float32, CPU)
    assert np.array_equal(decoded.double().numpy(), decoded_by_the_format(name, data, 200))


@pytest.mark.parametrize("name", list(CODECS))
def test_a_message_does_not_depend_on_the_size_of_a_devices_pieces(name, monkeypatch):
    values = (256 * gaussian(BLOCK * 10)).round()
    data, decoded = encoded(name, values), round_trip(name, values)
    monkeypatch.setattr(devices, "HOST_PIECE", 3 * BLOCK)
    assert encoded(name, values) == data and torch.equal(round_trip(name, values), decoded)


@pytest.mark.parametrize("name", list(CODECS))
def test_encoding_leaves_its_input_and_never_hides_a_blow_up(name):
    values = gaussian(2 * BLOCK)
    CODECS[name].encode(values, b"")
    assert torch.equal(values, gaussian(2 * BLOCK))
    for bad in (np.nan, np.inf, -np.inf):
        values[70] = bad
        assert not round_trip(name, values).isfinite().all()


def test_topk_sends_the_largest_of_each_32_and_is_never_picked_by_auto():
    groups = gaussian().view(-1, 32)
    sent = round_trip("topk", groups.view(-1)).view(-1, 32)
    assert (sent != 0).sum(1).max() == 1 and (sent != 0).float().mean() > 0.031
    assert (groups.abs().amax(1, keepdim=True) - groups.abs())[sent != 0].max() < 1e-4
    sizes = [CODECS[name].size(BLOCK, torch.float32) for name in AUTOMATIC]
    assert "topk" not in AUTOMATIC and sizes == sorted(sizes, reverse=True)


@given(st.sampled_from(list(CODECS)), st.data())
def test_any_bytes_of_the_right_size_decode(name, data):
    size = CODECS[name].size(2 * BLOCK, torch.float32)
    payload = memoryview(data.draw(st.binary(min_size=size, max_size=size)))
    assert CODECS[name].decode(payload, b"", torch.float32, CPU).shape == (2 * BLOCK,)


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


def assorted():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 3), nn.Conv2d(3, 5, 3), nn.BatchNorm1d(3), nn.Linear(9, 9).bfloat16())
    model.register_parameter("scalar", nn.Parameter(torch.tensor(2.0)))
    model.register_parameter("empty", nn.Parameter(torch.empty(0)))
    model.register_parameter("transposed", nn.Parameter(torch.randn(7, 11).T))
    model.register_parameter("complex", nn.Parameter(torch.randn(3, dtype=torch.complex64)))
    return model.to(memory_format=torch.channels_last)


@given(st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1), st.booleans()), max_size=12))
def test_a_replica_acts_as_one_vector(moves):
    replica = replica_of(assorted())
    end = replica.size + replica.statistics_size
    expected, padding = replica.read(0, end), replica_of(assorted())
    padding.write(torch.ones(end))
    real = padding.read(0, end)  # ones for weights, zeros between them
    for one, other, lands in moves:
        start, stop = sorted((int(one * end), int(other * end)))
        delta = torch.randn(stop - start) * real[start:stop]
        replica.correct(start, delta, 0.5)
        expected[start:stop] += 0.5 * delta
        assert replica.waiting.size <= 4 * end
        if lands:
            replica.land()
            assert replica.waiting.size == 0
        assert torch.allclose(replica.read(start, stop), expected[start:stop], atol=1e-5)
        assert torch.allclose(replica.read(0, end), expected, atol=1e-5)


def test_a_copy_gets_what_waits_and_the_model_does_not():
    model = assorted()
    replica, before = replica_of(model), {name: w.detach().clone() for name, w in model.named_parameters()}
    replica.correct(0, torch.ones(replica.size), 0.5)
    for name in ("1.weight", "3.weight", "transposed"):
        copy = before[name].contiguous().clone()
        replica.add_waiting(name, copy)
        assert torch.equal(copy, before[name] + 0.5) and torch.equal(model.get_parameter(name), before[name])


def test_a_replica_follows_tensors_that_are_replaced():
    model = nn.BatchNorm1d(2)
    replica = replica_of(model)
    end = replica.size + replica.statistics_size
    replica.read(0, end)
    model.weight.data, model.running_mean = torch.full((2,), 5.0), torch.full((2,), 7.0)
    replica.correct(0, torch.ones(end), 1.0)
    replica.land()
    assert model.weight.tolist() == [6, 6] and model.running_mean.tolist() == [8, 8]
