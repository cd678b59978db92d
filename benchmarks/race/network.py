"""A network namespace for each peer, with no way out and a token bucket on what it sends."""

import json
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from benchmarks.race.job import address

FRAME = 1514


@dataclass(frozen=True)
class Link:
    bits_a_second: float | None = None
    round_trip: float = 0.0


def ip(namespace: str, *commands: str) -> str:
    line = ["ip", "-netns", namespace, "-json", "-statistics", "-batch", "-"]
    return subprocess.check_output(line, input="\n".join(commands), text=True)


def bytes_sent(namespace: str) -> int:
    """As the kernel counts them, with every header."""
    return int(json.loads(ip(namespace, "link show eth0"))[0]["stats64"]["tx"]["bytes"])


@contextmanager
def network(peers: int, link: Link) -> Iterator[list[str]]:
    prefix = f"race-{secrets.token_hex(3)}"
    switch, hosts = f"{prefix}-switch", [f"{prefix}-{rank}" for rank in range(peers)]
    with ExitStack() as stack:
        for name in [switch, *hosts]:
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        if link.round_trip:
            stack.enter_context(_delay_line(switch, hosts, link.round_trip / 2))
        else:
            _bridge(switch, hosts)
        for rank, host in enumerate(hosts):
            ip(
                host,
                "link set lo up",
                f"address add {address(rank)}/24 dev eth0 noprefixroute",
                "link set eth0 up",
                "route add 10.99.0.0/24 dev eth0 congctl cubic",  # kernels differ in their default
            )
            if link.bits_a_second:
                _shape(host, link.bits_a_second)
        yield hosts


def _bridge(switch: str, hosts: list[str]) -> None:
    ip(switch, "link add name lan type bridge", "link set lan up")
    for rank, host in enumerate(hosts):
        ip(
            switch,
            f"link add port{rank} type veth peer name eth0 netns {host}",
            f"link set port{rank} master lan up",
        )


@contextmanager
def _delay_line(switch: str, hosts: list[str], seconds: float) -> Iterator[None]:
    line = [sys.executable, "-m", "benchmarks.race.delay", str(len(hosts)), str(seconds)]
    with subprocess.Popen(
        ["ip", "netns", "exec", switch, *line], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        assert process.stdout
        if not process.stdout.readline():
            raise RuntimeError("the delay line did not start: it needs /dev/net/tun")
        for rank, host in enumerate(hosts):
            ip(switch, f"link set port{rank} netns {host} name eth0")
        yield


def _shape(host: str, bits_a_second: float) -> None:
    rate = bits_a_second / 8
    ip(host, "link set eth0 gso_max_segs 1")  # or TCP would flood the queue with bursts of 64 KiB
    burst = max(2 * FRAME, rate * 0.002)
    queue = max(32 * FRAME, rate * 0.1)  # with fewer frames, TCP would spend its time in timeouts
    bucket = f"rate {bits_a_second:.0f}bit burst {burst:.0f} limit {queue:.0f}"
    subprocess.run(f"tc -netns {host} qdisc add dev eth0 root tbf {bucket}".split(), check=True)
