"""Who gets in, who is turned away, and what each is told."""

import gc
import socket
import time
from functools import partial

import pytest
import torch
from support import SECRET, addresses, background, eventually, mlp, regress, together

import peer
from peer import limits
from peer.network import rpc
from peer.network.handshake import Identity
from peer.network.rpc import grpc
from peer.network.tls import derive_credentials


def join(model, **settings):
    return peer.join(model, torch.optim.SGD(model.parameters(), lr=0.01), **{"run": "test", **settings})


def frozen(seed):
    model = mlp(seed)
    model[0].requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        (frozen(0), {"secret": "x" * 32}, "different secret"),
        (frozen(0), {"run": "other"}, "different runs.*'test'.*'other'"),
        (mlp(0), {}, r"different models.*2\.weight \[1, 16\].*0\.weight \[16, 8\]"),
        (frozen(1), {}, r"different models.*0\.weight .*frozen at"),
    ],
)
def test_a_stranger_is_told_why_and_disturbs_nobody(local, model, settings, cause):
    def standing():
        status = host.status()
        return host.members, [
            status[key] for key in ("graph_changes", "bytes_sent", "bytes_received", "step")
        ]

    with join(frozen(0)) as host:
        before = standing()
        with pytest.raises(peer.RefusedError, match=cause):
            join(model, peers=[host.address], **settings)
        assert standing() == before


def test_both_sides_hear_of_a_refusal(nodes, caplog):
    (host,) = nodes(1)
    with pytest.raises(peer.RefusedError), peer.Node(run="other", peers=[host.address]) as stranger:
        stranger.wait_for(2, timeout=20)
    assert "turned a peer away: different runs" in caplog.text


def test_plaintext_and_garbage_get_nothing(nodes):
    one, other = nodes(2)
    host, port = one.address.split(":")
    with (
        grpc.insecure_channel(one.address, [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError),
    ):
        channel.unary_unary("/peer.Peer/Status")(b"", timeout=5)
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert len(connection.recv(1000)) <= 7  # a TLS alert at most
    assert [
        float(result) for result in together(lambda node: node.average(torch.ones(())), [one, other])
    ] == [1, 1]
    assert one.members == ["n0", "n1"]


def test_a_message_past_the_limit_is_refused(nodes):
    (node,) = nodes(1)
    host, port = node.address.split(":")
    options = [option for option in rpc.CHANNEL_OPTIONS if "message_length" not in option[0]]
    credentials = rpc.channel_credentials(derive_credentials(SECRET))
    with grpc.secure_channel(rpc.target(host, int(port)), credentials, options) as channel:
        with pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary("/peer.Peer/Status")(bytes(limits.MESSAGE_BYTES + 1), timeout=20)
        assert refusal.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert list(channel.stream_stream("/peer.Peer/Control")(iter([b"not a frame"]), timeout=20)) == []
    assert node.members == ["n0"]


def test_a_manifest_past_the_limit_is_refused(monkeypatch):
    hello = Identity(1, "a", "run", manifest=["x" * 2000]).hello(0, "")
    monkeypatch.setattr(limits, "MANIFEST_BYTES", 1000)
    assert "over the limit" in Identity(2, "b", "run", manifest=["x"]).objection(hello)
    with pytest.raises(peer.UsageError, match="over the limit"):
        Identity(1, "a", "run", manifest=["x" * 2000])


@pytest.mark.parametrize(("limit", "value", "cause"), [("MEMBERS", 2, "2 members"), ("LINKS", 1, "1 links")])
def test_a_full_swarm_says_so(nodes, monkeypatch, limit, value, cause):
    first, _ = nodes(2)
    monkeypatch.setattr(limits, limit, value)
    with peer.Node(run="test", peers=[first.address]) as third:
        eventually(lambda: f"limit of {cause}" in third._engine.search.describe())
    assert first.members == ["n0", "n1"]


def test_a_closed_and_a_silent_port_have_their_own_messages(local):
    (closed,) = addresses(1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        silent = f"127.0.0.1:{listener.getsockname()[1]}"
        with peer.Node(run="test", peers=[closed, silent]) as node:
            eventually(lambda: f"{silent}: it did not answer in time" in node._engine.search.describe())
            with pytest.raises(peer.PeerTimeoutError, match=f"{closed}: connection refused"):
                node.wait_for(2, timeout=0)


def test_the_only_known_peer_may_start_later(local, caplog):
    (place,) = addresses(1)
    waiting = background(join, mlp(1), peers=[place])
    eventually(lambda: f"waiting for a listed peer ({place}: connection refused" in caplog.text)
    assert not waiting.done()
    first = join(mlp(0), listen=place)
    second = waiting.result(20)
    assert second.members == sorted([first.name, second.name])
    together(lambda swarm: swarm.finish(), [first, second])


def test_a_peer_that_lists_only_itself_starts(local):
    (place,) = addresses(1)
    with join(mlp(), listen=place, peers=[place, place.replace("127.0.0.1", "localhost")]) as swarm:
        assert swarm.members == [swarm.name]


def test_a_taken_port_and_a_wildcard_peer_are_refused(nodes):
    (node,) = nodes(1)
    with pytest.raises(peer.UsageError, match=r"listen: .*taken"):
        peer.Node(run="test", listen=node.address)
    with pytest.raises(peer.UsageError, match="peers"):
        peer.Node(run="test", peers=["0.0.0.0:7654"])


def test_ipv6_and_a_proxy_variable(nodes, monkeypatch):
    if not socket.has_dualstack_ipv6():
        pytest.skip("no IPv6")
    monkeypatch.setenv("https_proxy", f"http://{addresses(1)[0]}")
    assert nodes(2, listen="[::1]:0")[1].members == ["n0", "n1"]


def test_a_published_port_is_passed_on(nodes):
    (hidden,) = nodes(1)
    published = socket.create_server(("127.0.0.1", 0))
    place = f"127.0.0.1:{published.getsockname()[1]}"

    def pipe(source, target):
        with source, target:
            while data := source.recv(65536):
                target.sendall(data)

    def forward():
        for _ in range(2):
            near = published.accept()[0]
            far = socket.create_connection(("127.0.0.1", int(hidden.address.split(":")[1])))
            background(pipe, near, far.dup())
            background(pipe, far, near.dup())

    background(forward)
    with published, peer.Node(run="test", peers=[place]) as visitor:
        visitor.wait_for(2, timeout=20)
        assert place in visitor._engine.mesh.membership.members[hidden._engine.mesh.id].addresses


def test_four_that_start_at_once_are_always_one_swarm(local):
    def start(index):
        model = mlp(index)
        with join(model, name=f"p{index}", listen=places[index], peers=places, min_peers=4) as swarm:
            pass
        return swarm.digest(), tuple(swarm.participants)

    for _ in range(50):
        places = addresses(4)
        results = set(together(start, range(4)))
        assert [participants for _, participants in results] == [("p0", "p1", "p2", "p3")]


def test_mdns_and_a_list_give_no_duplicates(nodes):
    swarm = nodes(3, mdns=True)
    with peer.Node(run="test", name="n3", mdns=True) as unlisted:
        unlisted.wait_for(4, timeout=20)
        eventually(lambda: all(len(member["links"]) == 3 for member in unlisted.status()["members"]))
        assert swarm[0].members == ["n0", "n1", "n2", "n3"]


def test_a_peer_file_is_read_again_when_it_changes(nodes, tmp_path):
    (first,), file = nodes(1), tmp_path / "peers.txt"
    file.write_text("# nobody yet\n")
    with peer.Node(run="test", peers_file=file) as second:
        file.write_text(f"{first.address}\n")
        second.wait_for(2, timeout=20)


def test_a_taken_name_is_refused(local):
    with join(mlp(), name="twin") as first, pytest.raises(peer.RefusedError, match="name 'twin' is taken"):
        join(mlp(), name="twin", peers=[first.address])


def test_links_stay_few_in_a_larger_swarm(nodes):
    swarm = nodes(12)
    eventually(lambda: all(2 <= len(member["links"]) <= 4 for member in swarm[0].status()["members"]))
    assert all(len(node.members) == 12 for node in swarm)


def test_a_wall_clock_that_jumps_has_no_effect(local, monkeypatch):
    model, real_time = mlp(), time.time
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with peer.join(model, optimizer, run="test") as first:
        monkeypatch.setattr(time, "time", lambda: real_time() + 3600)
        second = join(mlp(), peers=[first.address])
        eventually(lambda: regress(model, optimizer) is not None and first.status()["exchanges"] > 3)
        assert second.status()["graph_changes"] == 1
        second.leave()


def test_ended_dials_hold_no_connection_until_a_garbage_collection(nodes, monkeypatch):
    monkeypatch.setattr("peer.network.transport.HANDSHAKE_TIMEOUT", 1.0)
    (node, other), results = nodes(2), []

    def calls():
        return sum(type(thing).__name__ == "StreamStreamCall" for thing in gc.get_objects())

    with socket.create_server(("127.0.0.1", 0)) as silent, peer.Node(run="test", secret="x" * 32) as stranger:
        other.close()
        node._engine.host.soon(lambda: setattr(node._engine.stack.dialler, "_dial", lambda *_: None))
        gc.collect()
        gc.disable()
        try:
            before = calls()
            for place in (
                other.address,
                f"127.0.0.1:{silent.getsockname()[1]}",
                stranger.address,
                node.address,
            ):
                node._engine.host.soon(partial(node._engine.transport.dial, place, results.append))
            eventually(lambda: len(results) == 4 and calls() <= before, 15)
        finally:
            gc.enable()
    assert len({result.failure for result in results}) == 4
