"""The GPU path. What needs a GPU skips without one; the rest runs its logic on the host."""

import contextlib
import time

import pytest
import torch
from support import eventually, flat, join_all, mlp, together
from torch import nn

from peer.algorithms.gossip import Gossip
from peer.algorithms.pacing import Policy
from peer.algorithms.progress import Progress
from peer.protocol.edge import Settled
from peer.tensors import compiling, kernels, waiting
from peer.tensors.codecs import BLOCK, CODECS
from peer.tensors.fusing import KERNELS, Fuser
from peer.tensors.heading import Heading
from peer.tensors.lanes import StreamLane
from peer.tensors.manifest import Manifest
from peer.tensors.replica import Replica

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
FUSIBLE = ["int8", "int4", "int2", "int1", "topk"]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS device")


class End:
    """One end of an edge, with a model that has a buffer and a bf16 layer."""

    def __init__(self, codec, seed, device=CPU, spare_memory=None):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(8, 8).bfloat16()).to(
            device
        )
        optimizer = torch.optim.SGD(self.model.parameters())
        self.replica = Replica(Manifest(self.model, optimizer), spare_memory)
        heading = Heading(self.replica, optimizer, self.replica.manifest.weights)
        self.gossip = Gossip(self.replica, heading, Progress(time.monotonic), Policy(codec), time.thread_time)
        self.gossip.fuser = None
        self.edge = self.gossip.open("other", b"", lambda: 0.0)

    def values(self):
        return self.replica.read(0, self.replica.size).cpu()


def exchange(ends, numbers):
    """An exchange is unfit if the two references differ in a bit, which is checked in one of eight."""
    for number in numbers:
        messages = [end.edge.compose(number, void=False) for end in ends]
        for half, _ in messages:
            half.number = number
        for end, mine, theirs in zip(ends, messages, reversed(messages), strict=True):
            assert end.edge.settle(mine, theirs) is (Settled.MIXED if number else Settled.VOID)
            end.replica.land()


def assert_they_meet(ends):
    one, other = (end.values() for end in ends)
    for end in ends:
        end.gossip.progress.own_steps = 10
    exchange(ends, range(60))
    assert all(torch.allclose(end.values(), (one + other) / 2, atol=1e-3) for end in ends)


def test_references_that_differ_in_one_bit_are_noticed():
    ends = [End("int8", seed) for seed in range(2)]
    exchange(ends, range(2))
    ends[0].edge._reference.get(0, BLOCK).view(torch.int32)[7] ^= 1 << 20
    with pytest.raises(AssertionError, match="UNFIT"):
        exchange(ends, range(2, 60))


@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=needs_cuda)])
def test_a_reference_follows_the_devices_spare_memory_and_the_results_stay_the_same(device):
    spare = [1e9]
    ends = [End("int1", 0, device, lambda: spare[0]), End("int1", 1)]
    plain = [End("int1", 0, device), End("int1", 1)]
    places = []
    for turn, (steps, spare[0]) in enumerate([(0, 1e9), (5, 1e9), (5, -1), (5, 100), (5, 1e9)]):
        for pair in (ends, plain):
            pair[0].gossip.progress.own_steps = steps
            pair[0].model[0].weight.data.add_(0.1)
            exchange(pair, range(16 * turn, 16 * turn + 16))
        places.append("host" if ends[0].edge._reference.staged else "device")
        assert torch.equal(ends[0].values(), plain[0].values())
    assert places == ["host", "device", "host", "host", "device"]


@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=needs_cuda)])
def test_a_backlog_waits_on_the_host_when_the_device_is_short(device, monkeypatch):
    monkeypatch.setattr(waiting, "SMALL_BACKLOG", 4 * BLOCK)
    end = End("int8", 0, device, lambda: -1)
    expected = end.values()
    for start in (0, BLOCK, 2 * BLOCK, BLOCK + 9):
        end.replica.correct(start, torch.ones(BLOCK, device=device), 0.5)
        expected[start : start + BLOCK] += 0.5
    assert end.replica.waiting.on_host == 8 * BLOCK and torch.allclose(end.values(), expected)
    end.replica.land()
    assert torch.allclose(end.model[0].weight.cpu().flatten(), expected[:256])


@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=needs_cuda)])
@pytest.mark.parametrize("name", list(CODECS))
def test_autocast_and_matmul_precision_change_no_decoded_bit(name, device):
    codec, values = CODECS[name], 1e-9 * torch.randn(BLOCK * 300)  # too small for float16
    data = memoryview(b"".join(codec.encode(values.to(device), b"seed")))
    expected = codec.decode(data, b"seed", torch.float32, CPU)
    try:
        torch.set_float32_matmul_precision("medium")
        with torch.autocast(device.type, torch.float16):
            decoded = codec.decode(data, b"seed", torch.float32, device)
            again = memoryview(b"".join(codec.encode(values.to(device), b"seed")))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(decoded.cpu().view(torch.int32), expected.view(torch.int32))
    assert (1e9 * (codec.decode(again, b"seed", torch.float32, CPU) - expected)).square().mean() < 0.02


@pytest.mark.parametrize("name", ["int4", "int1", "topk"])
def test_the_graphs_that_the_compiler_gets_are_the_codec_at_any_size(name):
    graphs = {kernel: compiling.export(kernel, CODECS[name], CPU).module() for kernel in KERNELS}
    for kernel, graph in graphs.items():
        arguments = [compiling.example(kernel, CODECS[name], 37, CPU) for _ in range(2)]
        traced, written = graph(arguments[0]), kernel(CODECS[name], *arguments[1])
        count = 1 if kernel is kernels.mix else None  # a sum of squares rounds
        pairs = zip([arguments[0][1], *traced[:count]], [arguments[1][1], *written[:count]], strict=True)
        assert all(torch.equal(*pair) for pair in pairs)
    ends = [End(name, seed) for seed in range(2)]
    ends[0].gossip.fuser = fuser = Fuser(CPU)
    fuser.failure, calls = "given its kernels, it compiles no more", []
    for kernel, graph in graphs.items():
        fuser.ready[name, kernel.__name__] = lambda tensors, graph=graph: (
            calls.append(graph) or graph(tensors)
        )
    assert_they_meet(ends)
    assert set(calls) == set(graphs.values())


def test_a_kernel_that_is_wrong_in_one_bit_is_refused():
    def nearly(tensors):
        results = kernels.mix(CODECS["int8"], *tensors)
        tensors[1].view(torch.int32)[-1] ^= 1
        return results

    with pytest.raises(RuntimeError, match="differs from its definition"):
        compiling.check(nearly, kernels.mix, CODECS["int8"], CPU)


def test_without_a_compiler_exchanges_go_on_unfused(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    ends = [End("int8", seed) for seed in range(2)]
    ends[0].gossip.fuser = fuser = Fuser(CPU, tmp_path)
    assert_they_meet(ends)
    fuser.wait()
    assert "compiler" in fuser.failure and not fuser.ready and not fuser.wants("int1")
    exchange(ends, range(60, 63))


class Stream:
    """Stands in for CUDA's. It notes what it comes after, and finishes nothing unless the host waits."""

    def __init__(self, *_, **__):
        self.cuda_stream, self.after = id(self), set()

    def record_event(self, event=None):
        event = event or Event()
        event.covers = self.after | {event}
        self.after.add(event)
        return event

    def wait_event(self, event):
        self.after |= event.covers

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


class Event:
    def __init__(self, **_):
        self.done = False

    def query(self):
        return self.done

    def synchronize(self):
        for event in self.covers:
            event.done = True

    def elapsed_time(self, end):
        return 250.0


def test_streams_wait_only_for_uses_of_the_same_range(monkeypatch):
    current = [trainer := Stream()]

    @contextlib.contextmanager
    def on(stream):
        current.append(stream)
        yield
        current.pop()

    stand_ins = {"Stream": Stream, "Event": Event, "stream": on, "device": contextlib.nullcontext}
    for name, stand_in in {**stand_ins, "current_stream": lambda _: current[-1]}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    lane = StreamLane(GPU)

    def use(start, stop):
        with lane.using(start, stop):
            return current[-1].record_event()

    def job():
        assert landed not in use(64, 128).covers
        read = use(32, 128)
        with on(trainer):  # a step ends while the read is still queued
            assert read not in use(0, 32).covers and read in use(100, 200).covers
        return read

    landed = use(0, 64)
    read, seconds = lane.run(job, lambda: 0.0)
    assert landed in read.covers and read.done and seconds == 0.25
    assert not use(0, 1).done


@pytest.mark.parametrize(
    "device", [pytest.param(GPU, marks=needs_cuda), pytest.param("mps", marks=needs_mps)]
)
@pytest.mark.parametrize("name", list(CODECS))
def test_an_accelerator_mixes_with_a_cpu(name, device):
    assert_they_meet([End(name, 0, device), End(name, 1)])


@needs_cuda
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", FUSIBLE)
def test_fused_kernels_mix_with_a_cpu(name):
    ends = [End(name, 0, GPU), End(name, 1)]
    ends[0].gossip.fuser = fuser = Fuser(GPU)
    fuser.prepare(name)
    fuser.wait()
    assert fuser.failure is None
    assert_they_meet(ends)


@needs_cuda
def test_a_read_comes_after_a_landing_that_is_still_queued_and_landing_never_waits():
    end = End("int8", 0, GPU)
    replica, expected = end.replica, end.values() + 1
    replica.lane.run(lambda: replica.correct(0, torch.ones(replica.size, device=GPU), 1.0), time.thread_time)
    torch.cuda._sleep(1 << 30)
    try:
        torch.cuda.set_sync_debug_mode("error")
        replica.land()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    read, _ = replica.lane.run(lambda: replica.read(0, 256).cpu(), time.thread_time)
    assert torch.allclose(read, expected[:256])


@needs_cuda
def test_a_gpu_peer_and_a_cpu_peer_end_with_one_model():
    models = [mlp(0).to(GPU), mlp(1)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.0) for model in models]
    swarms = join_all(models, optimizers, codec="int1")
    models[1][0].weight.data.add_(0.1)

    def spread():
        for optimizer in optimizers:
            optimizer.step()
        return (flat(models[0]).cpu() - flat(models[1])).abs().max()

    eventually(lambda: spread() < 1e-4)
    together(lambda swarm: swarm.finish(), swarms)
    assert torch.equal(flat(models[0]).cpu(), flat(models[1]))
