"""What loopback cannot show, between network namespaces that have no way out."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import SECRET, command, eventually, last_json, together


def can_make_namespaces():
    tools = all(map(shutil.which, ["ip", "nft", "unshare"]))
    return tools and os.geteuid() == 0 and subprocess.run(["unshare", "--net", "true"]).returncode == 0


pytestmark = pytest.mark.skipif(not can_make_namespaces(), reason="needs root, iproute2 and nftables")


class Hosts:
    def __init__(self, stack):
        self._stack, self._prefix = stack, f"peer-{secrets.token_hex(3)}-"

    def prefix(self, host):
        return ["ip", "netns", "exec", self._prefix + host]

    def run(self, host, script):
        subprocess.run([*self.prefix(host), "sh", "-ec", script], check=True)

    def add(self, host):
        subprocess.run(["ip", "netns", "add", self._prefix + host], check=True)
        self._stack.callback(subprocess.run, ["ip", "netns", "delete", self._prefix + host])
        self.run(host, "ip link set lo up")

    def add_switch(self, switch):
        self.add(switch)
        self.run(switch, "ip link add lan type bridge mcast_snooping 0; ip link set lan up")

    def plug(self, host, switch, address):
        self.run(switch, f"ip link add to-{host} type veth peer name eth0 netns {self._prefix}{host}")
        self.run(switch, f"ip link set to-{host} master lan up")
        self.run(host, f"ip address add {address}/24 dev eth0; ip link set eth0 up")

    def lan(self, count):
        self.add_switch("net")
        for index in range(count):
            self.add(f"h{index}")
            self.plug(f"h{index}", "net", f"10.99.0.{index + 1}")


@pytest.fixture
def hosts(monkeypatch):
    monkeypatch.setenv("PEER_SECRET", SECRET)
    with contextlib.ExitStack() as stack:
        yield Hosts(stack)


def train_digits(hosts, *flags):
    def run(index):
        own = ["--shard", f"{index}/4", "--seed", index, "--json"]
        return last_json(command("run", "digits", *own, *flags, prefix=hosts.prefix(f"h{index}")))

    results = together(run, range(4))
    print([result["metrics"]["accuracy"] for result in results], results[0]["digest"])
    assert len({result["digest"] for result in results}) == 1 and len(results[0]["participants"]) == 4
    assert min(result["metrics_before_average"]["accuracy"] for result in results) >= 0.95


def test_four_peers_meet_by_mdns_alone(hosts):
    hosts.lan(4)
    train_digits(hosts)


def test_two_peers_behind_separate_nats_are_full_members(hosts):
    hosts.lan(2)
    for index in (2, 3):
        router = f"r{index}"
        hosts.add_switch(router)
        hosts.plug(router, "net", f"10.99.0.{index + 1}")
        hosts.add(f"h{index}")
        hosts.plug(f"h{index}", router, "192.168.99.2")  # the same private address for both
        hosts.run(router, "ip address add 192.168.99.1/24 dev lan; echo 1 > /proc/sys/net/ipv4/ip_forward")
        chain = "add chain nat out { type nat hook postrouting priority 100; }"
        hosts.run(router, f"nft 'add table nat; {chain}; add rule nat out oifname eth0 masquerade'")
        hosts.run(f"h{index}", "ip route add default via 192.168.99.1")
    train_digits(hosts, "--no-mdns", "--peers", "10.99.0.1")


@contextlib.contextmanager
def daemon(hosts, host, *flags):
    line = [*hosts.prefix(host), sys.executable, "-m", "peer", "run", "digits", *flags]
    with Path(f"{host}.log").open("w") as log, subprocess.Popen(line, stderr=log, stdout=log) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_silent_partition_is_noticed_and_heals(hosts):
    hosts.lan(2)

    def members(host):
        status = command("status", "127.0.0.1", "--json", prefix=hosts.prefix(host))
        return status.returncode == 0 and [member["role"] for member in last_json(status)["members"]]

    flags = ["--no-mdns", "--peers", "10.99.0.1", "--steps", "1000000", "--step-time", "10ms"]
    with (
        daemon(hosts, "h0", "--shard", "0/2", *flags),
        daemon(hosts, "h1", "--shard", "1/2", *flags) as second,
    ):
        eventually(lambda: members("h0") == ["training"] * 2)
        chain = "add chain inet cut in { type filter hook input priority 0; }"
        hosts.run("h0", f"nft 'add table inet cut; {chain}; add rule inet cut in iifname eth0 drop'")
        eventually(lambda: members("h0") == members("h1") == ["training"])
        hosts.run("h0", "nft delete table inet cut")
        eventually(lambda: members("h0") == members("h1") == ["training"] * 2)
        status = lambda: last_json(command("status", "10.99.0.1", "--json", prefix=hosts.prefix("h1")))  # noqa: E731
        exchanges = status()["exchanges"]
        eventually(lambda: status()["exchanges"] > exchanges + 10)
        second.terminate()
        assert second.wait(30) == 143


def test_without_multicast_a_peer_says_what_it_tried(hosts):
    hosts.add("h0")
    with daemon(hosts, "h0", "--shard", "0/2"):
        eventually(lambda: "waiting for 1 more of 2 peers (mDNS" in Path("h0.log").read_text())
