import asyncio
import gc
import signal
import threading
import time

import psutil
import pytest
import torch
from support import addresses, background, eventually, together

import peer


def noise(seed, count):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("count", [1, 2, 3, 5, 8])
def test_300_rounds_are_right_and_bit_identical(nodes, count):
    swarm = nodes(count)
    sizes = [700_001 if round_ % 50 == 0 else 1000 for round_ in range(300)]

    def run(index):
        results = [noise(1000 * round_ + index, size) for round_, size in enumerate(sizes)]
        for tensor in results:
            assert swarm[index].average(tensor, timeout=30).participants == [f"n{i}" for i in range(count)]
        return results

    results = together(run, range(count))
    for round_, size in enumerate(sizes):
        inputs = torch.stack([noise(1000 * round_ + index, size) for index in range(count)]).double()
        bound = count * 2**-24 * inputs.abs().mean(0)  # one rounding for each addition and the division
        assert ((results[0][round_] - inputs.mean(0)).abs() <= bound).all()
        assert all(torch.equal(results[0][round_], other[round_]) for other in results)


def odd_tensors(shift):
    return {
        "0-d": torch.tensor(1.0 + shift),
        "empty": torch.empty(0, 3),
        "zeros": torch.zeros(5),
        "huge int": torch.tensor([2**62 + 1, -(2**62) - 3, -1]),
        "int": torch.tensor([4, -8], dtype=torch.int32) + shift,
        "bool": torch.tensor([True, False]),
        "transposed": (torch.arange(12.0).view(3, 4) + shift).T,
        "strided": (torch.arange(10.0) + shift)[::3],
        "channels last": (torch.arange(48.0).view(2, 4, 3, 2) + shift).to(memory_format=torch.channels_last),
        "bf16": torch.full((3,), 2.0 + shift, dtype=torch.bfloat16),
        "double": torch.tensor([1 + 2**-40 + shift], dtype=torch.float64),
        "complex": torch.tensor([1 + 2j]) + shift,
        "parameter": torch.nn.Parameter(torch.ones(2) + shift),
    }


def test_odd_tensors_come_back_in_place(nodes):
    swarm, inputs = nodes(3), [odd_tensors(shift) for shift in (0, 1, 2)]
    inputs[1] = dict(reversed(inputs[1].items()))
    together(lambda index: swarm[index].average(inputs[index]), range(3))
    for tensors in inputs:
        for name, expected in odd_tensors(1).items():
            assert torch.equal(tensors[name], expected), name
            assert (tensors[name].dtype, tensors[name].stride()) == (expected.dtype, expected.stride())


def test_weights_give_the_weighted_mean(nodes):
    swarm, tensors = nodes(3), [torch.tensor([0.0]), torch.tensor([4.0]), torch.tensor([torch.nan])]
    together(lambda index: swarm[index].average([tensors[index]], weight=(1, 3, 0)[index]), range(3))
    assert [float(tensor) for tensor in tensors] == [3.0] * 3


def test_a_timeout_leaves_the_input_and_the_next_call_works(nodes):
    swarm, tensors = nodes(2), [torch.zeros(600_000), torch.ones(600_000)]
    with pytest.raises(peer.PeerError, match="timed out"):
        swarm[0].average(tensors[0], timeout=0.3)
    assert not tensors[0].any()
    tensors[0] += 3
    together(lambda index: swarm[index].average(tensors[index], timeout=20), range(2))
    assert all((tensor == 2).all() for tensor in tensors)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ([torch.ones(3), torch.ones(3), torch.ones(4)], "different tensors"),
        ([torch.full((3,), 3e38)] * 3, "overflows"),
    ],
)
def test_a_round_that_cannot_be_right_raises_everywhere(nodes, inputs, cause):
    swarm = nodes(3)

    def run(index):
        tensor = inputs[index].clone()
        with pytest.raises(peer.PeerError, match=cause):
            swarm[index].average(tensor, timeout=20)
        assert torch.equal(tensor, inputs[index])
        return float(swarm[index].average(torch.tensor(float(index)), timeout=20))

    assert together(run, range(3)) == [1.0] * 3


@pytest.mark.parametrize("bad", [3.5, ["text"], torch.ones(1).expand(4), torch.eye(2).to_sparse()])
def test_bad_input_is_refused(nodes, bad):
    with pytest.raises(peer.UsageError):
        nodes(1)[0].average(bad)


def test_a_joiner_enters_at_the_next_call(nodes):
    first, second = nodes(2)
    for _ in range(3):
        together(lambda node: node.average(torch.zeros(1)), [first, second])
    opened = background(first.average, torch.tensor(0.0))
    eventually(lambda: second._engine.stack.rounds.needs(first._engine.mesh.id))
    with peer.Node(run="test", name="late", peers=[second.address]) as late:
        late.wait_for(3, timeout=20)
        waiting = background(late.average, torch.tensor(9.0))
        assert float(second.average(torch.tensor(2.0))) == float(opened.result(20)) == 1.0
        results = together(lambda node: node.average(torch.tensor(0.0)), [first, second])
        assert [float(result) for result in (*results, waiting.result(20))] == [3.0] * 3


def test_peers_that_only_dial_out_are_full_members(nodes):
    (hub,) = nodes(1)
    hidden = [peer.Node(run="test", name=f"h{i}", peers=[hub.address], advertise="none") for i in range(3)]

    def run(index):
        with (node := [hub, *hidden][index]):
            node.wait_for(4, timeout=20)
            return float(node.average(torch.tensor(float(index))))

    assert together(run, range(4)) == [1.5] * 4


async def test_async_nodes(local):
    async with peer.AsyncNode(run="test") as one, peer.AsyncNode(run="test", peers=[one.address]) as other:
        await asyncio.gather(one.wait_for(2, 20), other.wait_for(2, 20))
        tensors = torch.tensor([1.0]), torch.tensor([2.0])
        results = await asyncio.gather(one.average(tensors[0]), other.average(tensors[1]))
    assert [float(tensor) for tensor in tensors] == [1.5, 1.5]
    assert results[0].participants == sorted([one.name, other.name])


def averager(pipe, index, places, cap):
    with peer.Node(
        run="test", name=f"n{index}", listen=places[index], peers=places, max_bandwidth=cap
    ) as node:
        node.wait_for(len(places), timeout=30)
        tensor = noise(index, 3_000_000)
        future = background(node.average, tensor)
        eventually(lambda: node.status()["bytes_sent"] > 2e6 or future.done())
        pipe.send("sending")
        participants = future.result().participants
        pipe.send((time.monotonic(), participants, tensor.numpy().tobytes()))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_survivors_of_a_fault_in_mid_round_get_one_right_result(spawn, number):
    places = addresses(4)
    victim, *survivors = [spawn(averager, index, places, None if index else "5MB/s") for index in range(4)]
    assert victim.receive() == "sending"
    victim.signal(number)
    struck = time.monotonic()
    results = [(survivor.receive(), survivor.receive())[1] for survivor in survivors]
    print(f"the survivors returned after {max(result[0] for result in results) - struck:.2f} s")
    assert all(result[1:] == (["n1", "n2", "n3"], results[0][2]) for result in results)
    expected = sum(noise(index, 3_000_000) for index in (1, 2, 3)) / 3
    assert torch.allclose(
        torch.frombuffer(bytearray(results[0][2]), dtype=torch.float32), expected, atol=1e-6
    )


def test_rounds_and_aborted_transfers_leak_nothing(nodes):
    swarm, process = nodes(2), psutil.Process()

    def use(rounds, aborts):
        large = torch.ones(500_000)
        for _ in range(aborts):
            with pytest.raises(peer.PeerTimeoutError):
                swarm[0].average(large, timeout=0.002)
        # Of the same shape, since a call can meet the last abort before the news that it was taken back.
        together(lambda node: node.average(large.clone(), timeout=30), swarm)
        together(lambda node: [node.average(torch.ones(100), timeout=30) for _ in range(rounds)], swarm)
        gc.collect()
        return process.memory_info().rss, process.num_fds(), threading.active_count(), len(gc.get_objects())

    before, after = use(200, 50), use(10_000, 500)
    assert after[0] - before[0] < 30e6
    assert after[1] <= before[1]
    assert after[2] <= before[2] + 2  # the two callers may not have ended yet
    assert after[3] - before[3] < 2000
