import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from peer.errors import UsageError
from peer.network.secret import default_secret_path, load_secret, new_secret
from peer.settings import Settings


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


def test_peers_that_start_at_once_make_one_private_secret():
    barrier = threading.Barrier(8)

    def start(_):
        barrier.wait()
        return load_secret(Settings())

    path = default_secret_path()
    with ThreadPoolExecutor(8) as pool:
        for _ in range(10):
            path.unlink(missing_ok=True)
            assert set(pool.map(start, range(8))) == {path.read_text().strip()}
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(path.parent.iterdir()) == [path]


def test_a_given_secret_stores_nothing(tmp_path):
    secret, path = new_secret(), tmp_path / "given"
    path.write_bytes(f"\ufeff {secret}\r\n".encode())
    assert load_secret(Settings(secret=secret)) == load_secret(Settings(secret_file=path)) == secret
    assert not default_secret_path().exists()


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "No such file"), (b"hunter2", "32 characters"), (b"\xff" * 40, "UTF-8")]
)
def test_a_bad_secret_file(tmp_path, content, cause):
    path = tmp_path / "given"
    if content:
        path.write_bytes(content)
    with pytest.raises(UsageError, match=cause) as caught:
        load_secret(Settings(secret_file=path))
    assert str(path) in str(caught.value)
    assert "hunter2" not in str(caught.value).replace(str(path), "")


def test_no_place_for_the_default_file():
    folder = default_secret_path().parent
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.touch()
    with pytest.raises(UsageError, match="PEER_SECRET"):
        load_secret(Settings())
