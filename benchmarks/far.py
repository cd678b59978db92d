"""The share of a long link that `average` and a state transfer use. Two peers, each in a namespace."""

import json
import os
import secrets
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.race.job import address
from benchmarks.race.network import Link, network

LINK = Link(bits_a_second=100e6, round_trip=0.1)
MEGABYTES = 100
GREETING_BYTES = 14_000  # two TLS handshakes and the summaries; less than TCP's first flight of the state


def when_asked(rank: int) -> float:
    """When the joiner asked for the state: a round trip before more came in than greetings account for."""
    counter, deadline = Path("/sys/class/net/eth0/statistics/rx_bytes"), time.monotonic() + 60
    enough = int(counter.read_text()) + GREETING_BYTES
    while rank and int(counter.read_text()) < enough and time.monotonic() < deadline:
        time.sleep(0.005)
    return time.monotonic() - LINK.round_trip


def work(rank: int) -> None:
    import torch

    import peer

    torch.set_num_threads(1)
    settings = {"listen": address(rank), "peers": [address(0)] * rank, "mdns": False}
    tensor, seconds = torch.full((MEGABYTES * 250_000,), float(rank)), {}
    with peer.Node(run="average", **settings) as node:
        node.wait_for(2, timeout=60)
        for name in ("first average", "second average"):
            node.average(torch.zeros(1))
            began = time.monotonic()
            node.average(tensor)
            seconds[name] = time.monotonic() - began
    assert bool((tensor == 0.5).all())

    model = torch.nn.ParameterList([tensor.fill_(rank)])
    optimizer = torch.optim.SGD(model.parameters())
    time.sleep(2 * rank)  # the donor is under way first
    began, asked = time.monotonic(), ThreadPoolExecutor().submit(when_asked, rank)
    with peer.join(model, optimizer, run="join", **settings) as swarm:
        seconds["state transfer"] = time.monotonic() - asked.result()
        seconds["whole join"] = time.monotonic() - began
        assert not model[0].any()
        while not rank and not any(member["role"] == "done" for member in swarm.status()["members"]):
            time.sleep(0.1)
    print(json.dumps(seconds))


def main() -> None:
    environment = os.environ | {"PEER_SECRET": secrets.token_hex(32)}
    with network(2, LINK) as hosts:
        lines = [
            ["ip", "netns", "exec", host, sys.executable, "-m", "benchmarks.far", str(rank)]
            for rank, host in enumerate(hosts)
        ]
        workers = [subprocess.Popen(line, stdout=subprocess.PIPE, env=environment) for line in lines]
        try:
            seconds = json.loads(workers[1].communicate(timeout=300)[0])
            workers[0].wait(60)
        finally:
            for worker in workers:
                worker.kill()
    for name, taken in seconds.items():
        share = MEGABYTES * 8e6 / taken / (LINK.bits_a_second or 1)
        print(f"{name} of {MEGABYTES} MB: {taken:.1f} s, {share:.0%} of the link")


if __name__ == "__main__":
    work(int(sys.argv[1])) if sys.argv[1:] else main()
