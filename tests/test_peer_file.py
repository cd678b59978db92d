import os
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peer.address import Address
from peer.errors import UsageError
from peer.network.peer_file import PeerEntry, read_peer_file

CLEAN = """\
frankfurt.example.org:7654
192.0.2.7   # default port
tokyo [2001:db8::1]:9

oregon 192.0.2.3:7654 -> tokyo, paris
paris paris.example.org
"""
ENTRIES = [
    PeerEntry(Address("frankfurt.example.org", 7654), None, (), 1),
    PeerEntry(Address("192.0.2.7", 7654), None, (), 2),
    PeerEntry(Address("2001:db8::1", 9), "tokyo", (), 3),
    PeerEntry(Address("192.0.2.3", 7654), "oregon", ("tokyo", "paris"), 5),
    PeerEntry(Address("paris.example.org", 7654), "paris", (), 6),
]


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "peers.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_peer_file(path)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("\n", "  \n "),
        CLEAN.replace("\n", " ,\n"),
        CLEAN.replace(" -> ", "->").replace(", ", ","),
        CLEAN.replace("example", "EXAMPLE").rstrip(),
        CLEAN + CLEAN + "192.0.2.3\n",
    ],
)
def test_untidy_files_read_like_a_clean_one(read, text):
    assert read(text) == ENTRIES


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("192.0.2.1 192.0.2.2", "one peer a line"),
        ("a:1 b:2", "one peer a line"),
        ("a, b:2", "one peer a line"),
        ("localhost b:2", "one peer a line"),
        ("a b c", "one peer a line"),
        ("a b:1 ->", "one peer a line"),
        ("host-a host-b", "could be two hosts"),
        ("host 7654", "after a colon"),
        ("0.0.0.0:7654", "wildcard"),
        ("a b:1 -> nobody", "'nobody'"),
        ("a b:1 -> a", "itself"),
        ("first 192.0.2.2", "already 192.0.2.9:7654, on line 1"),
        ("second 192.0.2.9", "already has the name 'first'"),
        ("caf\xe9", "UTF-8"),
    ],
)
def test_errors_name_the_file_and_line(read, line, cause):
    with pytest.raises(UsageError, match=rf"peers.txt, line 2: .*{cause}"):
        read(f"first 192.0.2.9\n{line}\n".encode("latin-1"))


def test_files_that_cannot_be_peer_files(tmp_path):
    with (tmp_path / "huge").open("wb") as huge:
        huge.truncate(2**20 + 1)
    os.mkfifo(tmp_path / "pipe")
    for name, cause in [("huge", "1 MiB"), ("pipe", "regular"), (".", "regular"), ("gone", "No such")]:
        with pytest.raises(UsageError, match=cause):
            read_peer_file(tmp_path / name)


PIECES = ["a", "b", "b:1", "192.0.2.1", "[::1]", " ", "\n", "\r", ",", "->", "#", ":", ".", "%", "\0", "²"]


@given(st.binary() | st.text() | st.lists(st.sampled_from(PIECES)).map("".join))
def test_only_usage_errors_are_raised(read, content):
    with suppress(UsageError):
        read(content)
