import pytest
from hypothesis import given
from hypothesis import strategies as st

from peer.address import Address, Listen, parse_address, parse_listen
from peer.errors import UsageError


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("Host-A.example.org", "host-a.example.org:7654"),
        (" my_service_1:80\r\n", "my_service_1:80"),
        ("absolute.example.", "absolute.example.:7654"),
        ("bücher.example", "xn--bcher-kva.example:7654"),
        ("192.0.2.7:65535", "192.0.2.7:65535"),
        ("::1", "[::1]:7654"),
        ("[2001:DB8:0::1]:9", "[2001:db8::1]:9"),
        ("[::ffff:192.0.2.7]", "192.0.2.7:7654"),
        ("[fe80::1%eth0]:9", "[fe80::1%eth0]:9"),
    ],
)
def test_an_address_has_one_spelling(text, canonical):
    assert str(parse_address(text)) == canonical


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["0.0.0.0:7654", "::", "[::]:1", "::ffff:0.0.0.0"], "wildcard"),
        (["a:0", "a:65536", "a:-1", "a:", "a:http"], "port"),
        (["https://a:1", "a/b"], "URL"),
        (["10.1", "192.0.2.256", "192.0.02.1", "7654", "0x7f000001", "1.2.3.4.5", "192.0.2.l"], "IPv4"),
        (["a\x00b", "a\nb", "a b", "a\u200bb"], "control character"),
        (["a..b", "-a", "me@host", "a" * 64, "[a]"], "host name"),
        (["a:1:2", "[::1", "[::1]7654"], "IPv6"),
        ([":7654"], "no host"),
        ([" "], "empty"),
    ],
)
def test_a_bad_address_names_its_cause(texts, cause):
    for text in texts:
        with pytest.raises(UsageError, match=cause):
            parse_address(text)


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        (0, "", 0),
        ("8000", "", 8000),
        (":8000", "", 8000),
        ("0.0.0.0", "0.0.0.0", None),
        ("[::]:0", "::", 0),
        ("LocalHost:1", "localhost", 1),
    ],
)
def test_listen(text, host, port):
    assert parse_listen(text) == Listen(host, port)


@pytest.mark.parametrize("text", [-1, 65536, "", "a:b", "http://a"])
def test_bad_listen(text):
    with pytest.raises(UsageError):
        parse_listen(text)


def test_kinds_of_host():
    def kinds(host):
        address = Address(host, 1)
        return address.is_ip, address.is_loopback, address.is_wildcard

    assert kinds("127.0.0.2") == kinds("::1") == (True, True, False)
    assert kinds("0.0.0.0") == kinds("::") == (True, False, True)
    assert kinds("localhost") == (False, True, False)
    assert kinds("") == (False, False, True)


@given(st.text() | st.text("aF01.:[]%-_") | st.ip_addresses().map(str))
def test_any_text_is_refused_or_round_trips(text):
    try:
        address = parse_address(text)
    except UsageError:
        return
    assert parse_address(str(address)) == address
