import os
import traceback
from pathlib import Path

import pytest

from peer.address import Address, Listen
from peer.errors import UsageError
from peer.settings import Settings, load_settings, parse_duration

SECRET = "correct-horse-battery-staple-0123456789"


@pytest.fixture(autouse=True)
def toml(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in list(os.environ):
        if variable.startswith("PEER_"):
            monkeypatch.delenv(variable)
    return tmp_path / "peer.toml"


def test_precedence(toml, monkeypatch):
    defaults = {"steps": 4}
    assert load_settings({}, defaults).steps == 4
    toml.write_text("steps = 3")
    monkeypatch.setenv("PEER_STEPS", "")
    assert load_settings({}, defaults).steps == 3
    monkeypatch.setenv("PEER_STEPS", "2")
    assert load_settings({"steps": None}, defaults).steps == 2
    assert load_settings({"steps": 1}, defaults).steps == 1
    assert Settings().steps is None


def test_every_setting_is_described_and_can_be_a_string(monkeypatch):
    cases = {
        "run": ("Cats & dogs/é", "Cats & dogs/é"),
        "steps": ("10_000", 10_000),
        "total_steps": ("5", 5),
        "weight": ("0.5", 0.5),
        "name": ("007\r", "007"),
        "listen": ("8000", Listen("", 8000)),
        "advertise": ("None", "none"),
        "peers": (" a:1, B ,a:1,", (Address("a", 1), Address("b", 7654))),
        "peers_file": ("peers.txt", Path("peers.txt")),
        "mdns": ("off", False),
        "secret": (SECRET + "\n", Settings(secret=SECRET).secret),
        "secret_file": ("~/s", Path.home() / "s"),
        "state_dir": ("~", Path.home()),
        "fresh": ("1", True),
        "checkpoint_every": ("5m", 300),
        "min_peers": ("3", 3),
        "algorithm": ("gossip", "gossip"),
        "topology": ("auto", "auto"),
        "codec": ("none", "none"),
        "local_steps": ("2", 2),
        "max_local_steps": ("2", 2),
        "max_bandwidth": ("8bit/s", 1),
    }
    for key, (text, value) in cases.items():
        assert getattr(load_settings({key: text}), key) == value
        with monkeypatch.context() as patch:
            patch.setenv(f"PEER_{key.upper()}", text)
            assert getattr(load_settings({}), key) == value
    assert all(field.description for field in Settings.model_fields.values())


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("run", ["", " ", "x" * 129, 5]),
        ("steps", [0, -1, True, 1.5, "many", 2**64]),
        ("weight", [0, True, "nan", "inf"]),
        ("listen", [True, "a:b", 1.5]),
        ("advertise", ["0.0.0.0", 7654]),
        ("peers", ["a:0", "a b", 5, [None], [("a", 1)]]),
        ("state_dir", ["", 5, "a\0b", "~no-such-user/x"]),
        ("mdns", ["maybe"]),
        ("checkpoint_every", [0, -1, True, "soon", "1e999"]),
        ("codec", ["int3"]),
        ("max_bandwidth", [50, "50", "50M", "50mb/s", "0MB/s", True]),
    ],
)
def test_a_bad_value_is_one_line_that_names_the_setting(key, values):
    for value in values:
        with pytest.raises(UsageError, match=rf"^{key} \(keyword or flag\): .*\Z"):
            load_settings({key: value})


def test_errors_name_the_source(toml, monkeypatch):
    toml.write_text("steps = 0")
    with pytest.raises(UsageError, match=r"steps \(peer.toml\)"):
        load_settings({})
    monkeypatch.setenv("PEER_STEPS", "x")
    with pytest.raises(UsageError, match="PEER_STEPS"):
        load_settings({})


def test_unknown_keys(toml):
    with pytest.raises(UsageError, match="did you mean 'steps'"):
        load_settings({"stpes": 1})
    toml.write_text("state-dir = 'x'")
    with pytest.raises(UsageError, match=r"peer.toml.*did you mean 'state_dir'"):
        load_settings({})


def test_only_a_near_miss_of_a_variable_is_an_error(monkeypatch):
    for suffix in [
        "PORT",
        "SERVICE_HOST",
        "SERVICE_PORT",
        "PORT_7654_TCP",
        "0_PORT",
        "NAMESPACE",
        "RUN_PORT",
    ]:
        monkeypatch.setenv(f"PEER_{suffix}", "x")
    load_settings({})
    monkeypatch.setenv("PEER_PEER_FILE", "x")
    with pytest.raises(UsageError, match="did you mean PEER_PEERS_FILE"):
        load_settings({})


def test_toml_from_windows(toml):
    toml.write_bytes(b'\xef\xbb\xbfrun = "cats"\r\npeers = ["a", "b:1"]\r\n')
    assert load_settings({}) == Settings(run="cats", peers="a,b:1")


@pytest.mark.parametrize("second", [b"run = cats\n", b"peers = [\n", b"run = '\xe9'"])
def test_broken_toml_names_the_line(toml, second):
    toml.write_bytes(b"steps = 1\n" + second)
    with pytest.raises(UsageError, match=r"peer.toml.*line 2"):
        load_settings({})


def test_the_stronger_of_two_alternatives_wins(monkeypatch):
    monkeypatch.setenv("PEER_SECRET", SECRET)
    settings = load_settings({"secret_file": "s", "total_steps": 9}, {"steps": 5})
    assert (settings.secret, settings.secret_file) == (None, Path("s"))
    assert (settings.steps, settings.total_steps) == (None, 9)
    with pytest.raises(UsageError, match="give only one"):
        load_settings({"steps": 1, "total_steps": 2})


def test_local_steps_lifts_only_a_default_maximum():
    assert load_settings({"local_steps": "50"}, {"max_local_steps": 20}).max_local_steps == 50
    assert load_settings({"local_steps": "5"}, {"max_local_steps": 20}).max_local_steps == 20
    with pytest.raises(UsageError, match="20 is below local_steps"):
        load_settings({"local_steps": 50, "max_local_steps": 20})


@pytest.mark.parametrize(
    ("listen", "advertise", "port"), [(None, "a", 7654), (0, "a", 7654), (9, "a", 9), (9, "a:7654", 7654)]
)
def test_advertised_port(listen, advertise, port):
    assert load_settings({"listen": listen, "advertise": advertise}).advertise == Address("a", port)


def test_the_secret_is_never_shown():
    assert SECRET not in repr(load_settings({"secret": SECRET}))
    for keywords in [{"secret": SECRET[:20]}, {"secrte": SECRET}, {"secret": [SECRET]}]:
        with pytest.raises(UsageError, match="secret") as caught:
            load_settings(keywords)
        assert SECRET[:20] not in "".join(traceback.format_exception(caught.value))


def test_units():
    assert [parse_duration(text) for text in (0, 1e-5, "250ms", "60 s", "1.5h")] == [0, 1e-5, 0.25, 60, 5400]
    for text in ("48Mbit/s", "48 Mbps", "48mbps", "48Mb/s", "6MB/s", "6 MBps", "6000kB/s", "0.048Gbit"):
        assert Settings(max_bandwidth=text).max_bandwidth == pytest.approx(6e6)
    assert Settings(max_bandwidth="1MiB/s").max_bandwidth == 2**20
