"""The shared secret: whoever has it is in."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

from peer.errors import UsageError
from peer.settings import Settings, check_secret, read_file


def new_secret() -> str:
    """256 random bits, in hex so that no shell or file format needs them quoted."""
    return secrets.token_hex(32)


def default_secret_path() -> Path:
    return platformdirs.user_config_path("peer", appauthor=False) / "secret"


def load_secret(settings: Settings) -> str:
    """`secret`, else the text of `secret_file`, else of the default file, which is made on first use."""
    if settings.secret is not None:
        return settings.secret.get_secret_value()
    path = settings.secret_file
    if path is None:
        path = default_secret_path()
        try:
            if not path.exists():
                _create(path)
        except OSError as error:
            raise UsageError(
                f"cannot create the secret file {path}: {error.strerror}; set PEER_SECRET or secret_file"
            ) from None
    text = read_file(path, "secret file")
    try:
        return check_secret(text)
    except UsageError as error:
        raise UsageError(f"secret file {path}: {error}") from None


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".secret-") as draft:  # mode 0600
        draft.write(new_secret() + "\n")
        draft.flush()
        os.fsync(draft.fileno())
        # A link appears whole and, unlike a rename, never replaces the file of a process that came first.
        with suppress(FileExistsError):
            path.hardlink_to(draft.name)
