"""One peer of average.py. Runs in the environment of the system that it measures."""

import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from importlib.metadata import version
from multiprocessing.connection import Connection
from types import SimpleNamespace

import torch

Job = SimpleNamespace  # system, rank, peers, elements, tensors, port, secret, folder, timeout
# A system joins its peers, then yields the call that averages `tensor` in place.
Averaging = Iterator[Callable[[], object]]

# With its defaults hivemind spends five seconds a round on matchmaking. With these a round starts
# as soon as the group is full; shorter waits gain nothing, nor do parts of 1 or 4 MiB.
HIVEMIND_TUNING = {"min_matchmaking_time": 1.0, "request_timeout": 0.5, "part_size_bytes": 2**21 - 2**16}


@contextmanager
def with_peer(job: Job, tensor: torch.Tensor, driver: Connection) -> Averaging:
    import peer

    driver.send(f"127.0.0.1:{job.port}")
    first = driver.recv()
    with peer.Node(
        run="benchmark",
        listen=f"127.0.0.1:{job.port}",
        peers=[first] if job.rank else [],
        mdns=False,
        secret=job.secret,
    ) as node:
        node.wait_for(job.peers, timeout=job.timeout)
        parts = list(tensor.chunk(job.tensors))
        yield lambda: node.average(parts)


@contextmanager
def with_hivemind(job: Job, tensor: torch.Tensor, driver: Connection) -> Averaging:
    import hivemind

    with ExitStack() as stack:
        address = f"/ip4/127.0.0.1/tcp/{job.port}"
        options = {"host_maddrs": [address], "nat_port_map": False, "auto_nat": False, "use_relay": False}
        if job.rank == 0:  # The others need its address, which holds an identity made at start.
            dht = hivemind.DHT(start=True, **options)
            driver.send(str(dht.get_visible_maddrs()[0]))
            driver.recv()
        else:
            driver.send(address)
            dht = hivemind.DHT(start=True, initial_peers=[driver.recv()], **options)
        stack.callback(dht.shutdown)
        # The averager moves `tensor` to shared memory and works on it there, so no copy is timed.
        averager = hivemind.DecentralizedAverager(
            [tensor],
            dht,
            start=True,
            prefix="benchmark",
            target_group_size=job.peers,
            min_group_size=job.peers,
            **HIVEMIND_TUNING,
        )
        stack.callback(averager.shutdown)
        yield lambda: averager.step(timeout=job.timeout)


@contextmanager
def with_gloo(job: Job, tensor: torch.Tensor, driver: Connection) -> Averaging:
    import torch.distributed as dist

    def average() -> None:
        dist.all_reduce(tensor)
        tensor.div_(job.peers)

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    driver.send(f"file://{job.folder}/gloo")  # A TCP rendezvous would listen on every interface.
    timeout = timedelta(seconds=job.timeout)
    dist.init_process_group("gloo", driver.recv(), timeout, world_size=job.peers, rank=job.rank)
    yield average
    dist.destroy_process_group()


SYSTEMS = {
    "peer": ("gossip-peer", with_peer),
    "hivemind": ("hivemind", with_hivemind),
    "gloo": ("torch", with_gloo),
}


def data(job: Job, rank: int, round_: int) -> torch.Tensor:
    return torch.rand(job.elements, generator=torch.Generator().manual_seed(round_ * job.peers + rank))


def serve(driver: Connection) -> None:
    """Goes through the rounds in step with the driver, which answers once every peer has reported."""
    job = Job(**driver.recv())
    torch.set_num_threads(1)
    tensor = torch.zeros(job.elements, dtype=torch.float32)
    distribution, system = SYSTEMS[job.system]
    with system(job, tensor, driver) as average, suppress(EOFError):  # The driver hangs up at the end.
        driver.send({distribution: version(distribution), "torch": torch.__version__})
        while True:
            round_ = driver.recv()
            tensor.copy_(data(job, job.rank, round_))
            driver.send("ready")
            driver.recv()  # The clock starts.
            try:
                average()
            except Exception as error:
                driver.send(repr(error))
            else:
                driver.send(None)
            driver.recv()  # The clock has stopped: checking takes no time from a slower peer.
            mean = sum(data(job, rank, round_) for rank in range(job.peers)) / job.peers
            driver.send((tensor - mean).abs().max().item())


if __name__ == "__main__":
    try:
        serve(Connection(int(sys.argv[1])))
    except Exception:
        traceback.print_exc()
        if os.getpgrp() == os.getpid():  # Take our children along, even if the driver is gone.
            os.killpg(0, signal.SIGKILL)
        raise
