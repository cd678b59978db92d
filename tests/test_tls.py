from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from peer.network.tls import SERVER_NAME, derive_credentials

OURS, THEIRS = "a" * 32, "b" * 32


@pytest.fixture(scope="module")
def echo():
    own = derive_credentials(OURS)
    methods = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler("test", methods)])
        port = server.add_secure_port(
            "127.0.0.1:0",
            grpc.ssl_server_credentials(
                [(own.key, own.certificate)], own.authority, require_client_auth=True
            ),
        )
        server.start()

        def call(*pems):
            options = [("grpc.ssl_target_name_override", SERVER_NAME), ("grpc.enable_http_proxy", 0)]
            credentials = grpc.ssl_channel_credentials(*pems)
            with grpc.secure_channel(f"ipv4:127.0.0.1:{port}", credentials, options) as channel:
                return channel.unary_unary("/test/Echo")(b"hello", timeout=10)

        yield call
        server.stop(None).wait()


def test_the_same_secret_connects(echo):
    own = derive_credentials(OURS)
    assert echo(own.authority, own.key, own.certificate) == b"hello"


@pytest.mark.parametrize(
    ("trusts", "shows"), [(THEIRS, THEIRS), (OURS, THEIRS), (THEIRS, OURS), (OURS, None)]
)
def test_both_ends_must_know_the_secret(echo, trusts, shows):
    own = shows and derive_credentials(shows)
    with pytest.raises(grpc.RpcError) as caught:
        echo(derive_credentials(trusts).authority, *((own.key, own.certificate) if own else ()))
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE


def test_each_peer_has_its_own_key_and_does_not_show_it():
    first, second = derive_credentials(OURS), derive_credentials(OURS)
    assert first.key != second.key
    assert "PRIVATE" not in repr(first)
