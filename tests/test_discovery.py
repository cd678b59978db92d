import asyncio
import socket
import subprocess
import sys
import threading
import time
import uuid

import psutil
import pytest

from peer.address import Address
from peer.errors import PeerError, UsageError
from peer.network import discovery, interfaces
from peer.network.discovery import Discovery, Hints, resolve
from peer.settings import Settings


def local(*ports):
    return {Address("127.0.0.1", port) for port in ports}


async def until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.005)


@pytest.fixture
async def start(monkeypatch):
    monkeypatch.setattr(discovery, "POLL_EVERY", 0.02)
    monkeypatch.setattr(discovery, "RESOLVE_EVERY", 0.02)
    started, run = [], uuid.uuid4().hex

    def start(port=None, host="127.0.0.1", on_change=lambda hints: None, **settings):
        started.append(Discovery(Settings(**{"run": run, "mdns": False, **settings}), on_change))
        started[-1].start(uuid.uuid4().hex, host, port)
        return started[-1]

    yield start
    for each in started:
        await each.close()


@pytest.fixture
def dns(monkeypatch):
    """Stands in for the system's resolver, so that no query leaves the machine."""
    records, released = {}, threading.Event()

    def getaddrinfo(host, *_, **__):
        if host.startswith(b"hung"):
            released.wait(30)
        if not (hosts := records.get(host.decode())):
            records["failures"] = records.get("failures", 0) + 1
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(0, 0, 0, "", (ip, 0)) for ip in hosts]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    yield records
    released.set()


def test_the_constructor_reads_the_file(tmp_path):
    path = tmp_path / "peers.txt"
    settings = Settings(peers="127.0.0.1:1,localhost:2", peers_file=path)
    with pytest.raises(UsageError, match=r"peers\.txt"):
        Discovery(settings, print)
    path.write_text("127.0.0.1:1\n127.0.0.1:3")
    made = Discovery(settings, print)
    assert made.hints == Hints(local(1, 3), unresolved={Address("localhost", 2): "not resolved yet"})
    assert f"peer file {path}" in made.describe()


async def test_resolve():
    assert (await resolve(Address("localhost", 1)))[0] == Address("127.0.0.1", 1)
    with pytest.raises(PeerError, match="cannot resolve"):
        await resolve(Address("x" * 300, 1))  # too long to fit in a DNS query


async def test_the_file_is_followed_and_a_bad_edit_keeps_the_last_list(start, tmp_path, caplog):
    path, seen = tmp_path / "peers.txt", []

    def save(text):
        (tmp_path / "draft").write_text(text)
        (tmp_path / "draft").replace(path)

    save("127.0.0.1:1")
    peer = start(peers_file=path, on_change=seen.append)
    save("localhost:2")
    await until(lambda: peer.hints.names.get(Address("127.0.0.1", 2)) == Address("localhost", 2))
    good = peer.hints
    save("one two three")
    await until(lambda: "line 1" in caplog.text)
    path.unlink()
    await until(lambda: "No such file" in caplog.text)
    await asyncio.sleep(0.1)
    assert peer.hints == seen[-1] == good
    save("127.0.0.1:3")
    await until(lambda: peer.hints == Hints(local(3)))
    assert len(caplog.records) == 2


async def test_a_name_appears_moves_and_outlasts_a_dns_failure(start, dns):
    name = Address("swarm", 1)
    peer = start(peers="swarm:1")
    await until(lambda: peer.hints.unresolved == {name: "Name or service not known"})
    dns["swarm"] = ["127.0.0.1", "::1", "0.0.0.0"]
    await until(lambda: peer.hints.listed == {Address("127.0.0.1", 1), Address("::1", 1)})
    dns["swarm"] = ["127.0.0.1"]
    await until(lambda: peer.hints.listed == local(1))
    dns.clear()
    await until(lambda: dns.get("failures", 0) > 2)
    assert peer.hints == Hints(local(1), names={Address("127.0.0.1", 1): name})


async def test_hung_lookups_hold_back_neither_other_names_nor_close(start, dns):
    peer = start(peers=[*(f"hung{i}" for i in range(2 * discovery.MAX_LOOKUPS)), "localhost:1"])
    await until(lambda: peer.hints.listed)
    await asyncio.wait_for(peer.close(), 2)


async def test_mdns_finds_the_others_of_the_run(start):
    first = start(1, mdns=True)
    stranger = start(9, mdns=True, run=uuid.uuid4().hex)
    second = start(2, "::1", mdns=True)
    await until(lambda: first.hints.found and second.hints.found)
    dials_out = start(None, mdns=True)
    await until(lambda: dials_out.hints.found == {Address("127.0.0.1", 1), Address("::1", 2)})
    assert (first.hints.found, second.hints.found) == ({Address("::1", 2)}, local(1))
    assert not stranger.hints.found
    assert first.describe() == "mDNS on 127.0.0.1"
    await second.close()
    await until(lambda: dials_out.hints.found == local(1))


async def test_mdns_remembers_a_bounded_number_of_peers(start, monkeypatch):
    monkeypatch.setattr("peer.network.mdns.MAX_SERVICES", 2)
    watcher = start(None, mdns=True)
    for port in (1, 2, 3):
        start(port, mdns=True)
        await until(lambda port=port: local(port) <= watcher.hints.found)
    assert len(watcher.hints.found) == 2


async def test_mdns_that_cannot_start_is_one_log_line(start, caplog):
    peer = start(1, "x" * 300, mdns=True, peers="localhost:1")
    await until(lambda: peer.hints.listed and "mDNS failed" in peer.describe())
    assert [record.name for record in caplog.records] == ["peer"]


async def test_close_at_any_moment_leaves_nothing_behind(start, caplog):
    import peer.network.mdns  # noqa: F401  (a slow first import would outlast close)

    def sockets():
        return {each.fd for each in psutil.Process().net_connections("udp")}

    tasks, threads, before = asyncio.all_tasks(), set(threading.enumerate()), sockets()
    for turns in range(0, 40, 2):
        each = start(1, mdns=True, peers="localhost")
        for _ in range(turns):
            await asyncio.sleep(0.0002)
        await each.close()
        assert asyncio.all_tasks() == tasks
        assert set(threading.enumerate()) <= threads
    assert sockets() <= before
    assert not caplog.records


AT_EXIT = """
import asyncio, atexit, socket, threading, time, uuid
from peer.network.discovery import Discovery
from peer.settings import Settings

socket.getaddrinfo = lambda *_, **__: time.sleep(600)
loop = asyncio.new_event_loop()
threading.Thread(target=loop.run_forever, daemon=True).start()

async def start():
    peer = Discovery(Settings(run=uuid.uuid4().hex, peers="hung"), print)
    peer.start("a", "127.0.0.1", 1)
    while peer.describe().startswith("mDNS;"):
        await asyncio.sleep(0.01)
    return peer

peer = asyncio.run_coroutine_threadsafe(start(), loop).result()
atexit.register(lambda: print(asyncio.run_coroutine_threadsafe(peer.close(), loop).result() or "closed"))
"""


def test_close_works_at_exit_with_a_hung_lookup():
    done = subprocess.run([sys.executable, "-c", AT_EXIT], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "closed\n", "")


def test_local_hosts(monkeypatch):
    adapters = [["127.0.0.1", "::1"]]
    monkeypatch.setattr(interfaces, "interfaces", lambda: adapters)
    assert interfaces.local_hosts("") == ["127.0.0.1", "::1"]
    adapters += [["fe80::1", "2001:db8::1", "169.254.0.1"], ["192.0.2.1"]]
    assert interfaces.local_hosts("") == interfaces.local_hosts("::") == ["192.0.2.1", "2001:db8::1"]
    assert interfaces.local_hosts("0.0.0.0") == ["192.0.2.1"]
    assert interfaces.local_hosts("::1") == ["::1"]
    adapters.append([f"192.0.2.{i}" for i in range(20)])
    assert len(interfaces.local_hosts("")) == 8
