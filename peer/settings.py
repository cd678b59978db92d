"""The one definition of each setting: its keyword, flag, PEER_* variable and peer.toml key."""

import difflib
import os
import stat
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, SecretStr, ValidationError, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from peer.address import DEFAULT_PORT, Address, Listen, parse_address, parse_listen
from peer.errors import UsageError
from peer.units import parse_bandwidth, parse_duration

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

__all__ = ["MAX_FILE_BYTES", "Settings", "check_secret", "load_settings", "parse_duration", "read_file"]

MAX_FILE_BYTES = 1 << 20
MIN_SECRET_LENGTH = 32

# The sources, strongest first, as error messages name them.
_KEYWORD, _VARIABLE, _TOML, _DEFAULT = _SOURCES = ("keyword or flag", "variable", "peer.toml", "task default")
# Two ways to say one thing: the stronger source's wins.
_ALTERNATIVES = (("secret", "secret_file"), ("steps", "total_steps"))


def read_file(path: Path, what: str) -> str:
    """The text of one of the user's small files; `what` names it in errors."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # a pipe or a device could block, or never end
            raise UsageError(f"{what} {path} is not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            raise UsageError(f"{what} {path} is over the limit of 1 MiB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {what} {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not UTF-8 text; save the {what} as UTF-8") from None


def check_secret(value: object) -> str:
    """The secret without the white space around it. Errors never show it."""
    if isinstance(value, SecretStr):
        value = value.get_secret_value()
    if not isinstance(value, str) or len(secret := value.lstrip("\ufeff").strip()) < MIN_SECRET_LENGTH:
        raise UsageError(f"a secret is {MIN_SECRET_LENGTH} characters or more; `peer secret new` makes one")
    return secret


def _parsed(parse: Callable[[Any], object]) -> BeforeValidator:
    def validate(value: object) -> object:
        try:
            return parse(value)
        except UsageError as error:  # pydantic ties only a ValueError to its field
            raise ValueError(str(error)) from None

    return BeforeValidator(validate)


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {value}")
    return value


def _path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not value or "\0" in str(value):
        raise ValueError(f"should be a path, not {value!r}")
    try:
        return Path(value).expanduser()
    except RuntimeError:
        raise ValueError(f"cannot find the home folder in {value!r}") from None


def _listen(value: object) -> Listen:
    if isinstance(value, bool) or not isinstance(value, Listen | Address | str | int):
        raise ValueError(f"should be host:port, a host or a port, not {value!r}")
    return value if isinstance(value, Listen) else parse_listen(str(value))


def _http(value: object) -> Listen | None:
    if value is None or value is False or str(value).lower() == "off":
        return None
    listen = _listen(value)
    if listen.port is None:
        raise ValueError(f"should be a port or host:port, not {value!r}")
    return Listen("127.0.0.1", listen.port) if str(value).isdigit() else listen


def _address(value: object, default_port: int = DEFAULT_PORT) -> Address:
    if not isinstance(value, str | Address):
        raise ValueError(f"should be an address such as host:{DEFAULT_PORT}, not {value!r}")
    try:
        return parse_address(str(value), default_port)
    except UsageError as error:
        raise ValueError(str(error)) from None


def _addresses(value: object) -> tuple[Address, ...]:
    found = []
    for item in value if isinstance(value, Iterable) and not isinstance(value, str) else [value]:
        parts = [part for part in item.split(",") if part.strip()] if isinstance(item, str) else [item]
        found += [_address(part) for part in parts]
    return tuple(dict.fromkeys(found))


Topology = Literal[
    "auto", "ring", "path", "star", "grid", "torus", "hypercube", "exponential", "complete",
    "one-peer-exponential", "finite-time", "file",
]  # fmt: skip
_Count = Annotated[int, Field(gt=0, lt=2**63), BeforeValidator(_number)]
_Text = Annotated[str, Field(min_length=1, max_length=128)]
_Path = Annotated[Path, BeforeValidator(_path)]


class Settings(BaseSettings):
    """A peer's settings. `Settings(...)` holds only what it is given; `load_settings` reads every source."""

    model_config = SettingsConfigDict(
        frozen=True,
        extra="forbid",
        env_prefix="PEER_",
        enable_decoding=False,
        hide_input_in_errors=True,
        validate_default=False,
    )

    run: _Text | None = Field(default=None, description="Name of the run. Only peers of one run meet.")
    steps: _Count | None = Field(default=None, description="Length of the run, in steps a peer.")
    total_steps: _Count | None = Field(
        default=None, description="Length of the run, in steps summed over all peers."
    )
    weight: Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)] = Field(
        default=1.0, description="This peer's share of the objective, such as its amount of data."
    )
    name: _Text | None = Field(
        default=None, description="This peer's name. Default: the host name plus a suffix."
    )
    listen: Annotated[Listen, _parsed(_listen)] = Field(
        default=Listen("", None),
        description="Host and port to serve on. Default: all interfaces, port 7654 or the next free one.",
    )
    advertise: Address | Literal["none"] | None = Field(
        default=None, description="The address that others dial, where it differs; 'none' to only dial out."
    )
    peers: Annotated[tuple[Address, ...], BeforeValidator(_addresses)] = Field(
        default=(), description="Addresses to start from, separated by commas."
    )
    peers_file: _Path | None = Field(
        default=None, description="File of peers, one a line. Re-read when it changes."
    )
    mdns: bool = Field(default=True, description="Find peers on the local network with mDNS.")
    secret: Annotated[SecretStr, _parsed(check_secret)] | None = Field(
        default=None, description="The swarm's shared secret, 32 characters or more."
    )
    secret_file: _Path | None = Field(
        default=None, description="File that holds the secret. Default: one in the user's config folder."
    )
    state_dir: _Path | None = Field(
        default=None, description="Folder for this peer's identity and checkpoints."
    )
    fresh: bool = Field(default=False, description="Set the checkpoint aside instead of resuming from it.")
    checkpoint_every: Annotated[float, Field(gt=0), _parsed(parse_duration)] = Field(
        default=60.0, description="Time between checkpoints, such as 60s or 5m."
    )
    min_peers: _Count = Field(default=1, description="How many peers a new run waits for, this one included.")
    algorithm: Annotated[str, Field(min_length=1)] = Field(
        default="gossip",
        description="gossip, dsgd, tracking, push-sum, diloco, decoupled-momentum, or file.py:Class.",
    )
    topology: Topology = Field(
        default="auto", description=f"Who are neighbours: {', '.join(get_args(Topology))}."
    )
    mixing_weights: Literal["metropolis", "uniform", "fastest"] = Field(
        default="metropolis", description="Weights on the topology's edges: metropolis, uniform or fastest."
    )
    sequence: Annotated[str, BeforeValidator(lambda value: str(_path(value)))] | None = Field(
        default=None, description="A finite-time sequence: exact, learned, learned-by-peers or a saved file."
    )
    tau: _Count | None = Field(default=None, description="The length of a learned sequence.")
    epsilon: Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)] | None = Field(
        default=None, description="The error that a sequence should leave after each cycle."
    )
    codec: Literal["auto", "none", "bf16", "int8", "int4", "int2", "int1", "topk"] = Field(
        default="auto", description="Compression: auto, none, bf16, int8, int4, int2, int1 or topk."
    )
    local_steps: _Count | None = Field(
        default=None, description="Steps between rounds, or between two exchanges of a fragment."
    )
    outer_lr: Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)] | None = Field(
        default=None, description="diloco: the outer step's learning rate."
    )
    outer_momentum: Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)] | None = Field(
        default=None, description="diloco: the outer step's Nesterov momentum."
    )
    fragments: _Count | None = Field(
        default=None, description="diloco: stream the model in this many parts, at staggered steps."
    )
    overlap: Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_number)] | None = Field(
        default=None, description="diloco: steps to train on while a round is under way."
    )
    grace: Annotated[float, Field(gt=0), _parsed(parse_duration)] | None = Field(
        default=None, description="diloco: close each round after this long with whoever is ready."
    )
    max_local_steps: _Count | None = Field(
        default=None, description="Wait after this many steps without an exchange while a neighbour is live."
    )
    max_bandwidth: Annotated[float, _parsed(parse_bandwidth)] | None = Field(
        default=None, description="Cap on what this peer sends, such as 50Mbit/s or 6MB/s."
    )
    http: Annotated[Listen | None, _parsed(_http)] = Field(
        default=None, description="Serve the dashboard and /metrics here. A bare port means loopback."
    )
    log_format: Literal["text", "json"] = Field(default="text", description="Log lines as text or json.")

    @field_validator("advertise", mode="before")
    @classmethod
    def _advertise(cls, value: object, info: ValidationInfo) -> Address | str | None:
        if value is None:
            return None
        if isinstance(value, str) and value.lower() == "none":
            return "none"
        listen = info.data.get("listen")  # absent if it failed its own check
        return _address(value, (listen and listen.port) or DEFAULT_PORT)

    @field_validator("max_local_steps")
    @classmethod
    def _not_below_local_steps(cls, value: int | None, info: ValidationInfo) -> int | None:
        if value is not None and value < (least := info.data.get("local_steps") or 0):
            raise ValueError(f"{value} is below local_steps, which is {least}")
        return value

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        *_: PydanticBaseSettingsSource,
        **__: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # load_settings merges the sources itself, because its errors say where a value came from.
        return (init_settings,)


def load_settings(keywords: Mapping[str, object], defaults: Mapping[str, object] = {}) -> Settings:
    """Settings from keywords, then PEER_* variables, then ./peer.toml, then a task's `defaults`."""
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for source, layer in zip(_SOURCES, (keywords, _read_variables(), _read_toml(), defaults), strict=True):
        for key, value in layer.items():
            if key not in Settings.model_fields:
                hint = f"; did you mean {guess!r}?" if (guess := _closest(key, 0.6)) else ""
                raise UsageError(f"unknown setting {key!r} ({source}){hint}")
            if value is not None and key not in values:
                values[key], sources[key] = value.strip() if isinstance(value, str) else value, source

    def named(key: str) -> str:
        return f"{key} (PEER_{key.upper()})" if sources[key] == _VARIABLE else f"{key} ({sources[key]})"

    for first, second in _ALTERNATIVES:
        if first in values and second in values:
            if sources[first] == sources[second]:
                raise UsageError(f"{named(first)} and {named(second)} are both set; give only one")
            del values[max(first, second, key=lambda key: _SOURCES.index(sources[key]))]

    # A task's default must not make the user's own value an error, so it is fitted afterwards.
    ceiling = values.pop("max_local_steps") if sources.get("max_local_steps") == _DEFAULT else None
    try:
        settings = Settings(**values)
        if ceiling is not None:
            ceiling = max(Settings(max_local_steps=ceiling).max_local_steps or 0, settings.local_steps or 0)
            settings = settings.model_copy(update={"max_local_steps": ceiling})
    except ValidationError as error:
        problem = error.errors()[0]
        key, why = str(problem["loc"][0]), problem["msg"]
        if problem["type"] == "value_error":
            why = why.removeprefix("Value error, ")
        else:
            why = why.removeprefix("Input ").removeprefix("String ").split(", unable to")[0]
            why += "" if key == "secret" else f", not {problem['input']!r:.60}"
        raise UsageError(f"{named(key)}: {why}") from None
    return settings


def _read_variables() -> dict[str, object]:
    for variable, value in os.environ.items():
        prefix, _, key = variable.lower().partition("_")
        # Only a near miss is an error: Kubernetes sets PEER_PORT and more for a service called "peer".
        unknown = prefix == "peer" and value.strip() and key not in Settings.model_fields
        if unknown and (guess := _closest(key, 0.8)):
            raise UsageError(f"unknown variable {variable}; did you mean PEER_{guess.upper()}?")
    return {key: value for key, value in EnvSettingsSource(Settings)().items() if value.strip()}


def _read_toml() -> dict[str, object]:
    path = Path("peer.toml")
    if not os.path.lexists(path):
        return {}
    text = read_file(path, "settings file")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        last = text.rstrip().count("\n") + 1
        why = str(error).replace("at end of document", f"at line {last}, the end of the file")
        raise UsageError(f"peer.toml is not valid TOML: {why}") from None


def _closest(key: str, cutoff: float) -> str | None:
    key = key.lower().replace("-", "_")
    # difflib scores swapped letters too low in a word as short as "run".
    swapped = [name for name in Settings.model_fields if sorted(name) == sorted(key)]
    return next(iter(swapped or difflib.get_close_matches(key, Settings.model_fields, 1, cutoff)), None)
