"""Addresses to dial and to listen on, as users write them."""

import ipaddress
import re
from dataclasses import dataclass

from peer.errors import UsageError

DEFAULT_PORT = 7654

_LABEL = re.compile(r"(?!-)[a-z0-9_-]{1,63}(?<!-)")
# The C library would read 10.1, 010.0.0.1 and 0x7f as IP addresses that the user did not mean.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")


@dataclass(frozen=True, order=True)
class Address:
    """A host name or IP address, and a port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_ip(self) -> bool:
        return _ip(self.host) is not None

    @property
    def is_loopback(self) -> bool:
        ip = _ip(self.host)
        return ip.is_loopback if ip else self.host.rstrip(".") == "localhost"

    @property
    def is_wildcard(self) -> bool:
        ip = _ip(self.host)
        return ip.is_unspecified if ip else not self.host


@dataclass(frozen=True)
class Listen:
    """Where to serve. Host "" is all interfaces; port None is DEFAULT_PORT or the next free one."""

    host: str
    port: int | None


def parse_address(text: str, default_port: int = DEFAULT_PORT) -> Address:
    """Reads an address to dial: `host`, `host:port`, an IPv6 address or `[IPv6]:port`."""
    host, port = _split(text)
    address = Address(host, default_port if port is None else port)
    if not host:
        raise _bad(text, "it has no host")
    if address.is_wildcard:
        raise _bad(text, "a wildcard cannot be dialled; give that machine's own name or IP address")
    if port == 0:
        raise _bad(text, "port 0 cannot be dialled")
    return address


def parse_listen(text: str | int) -> Listen:
    """Reads `host:port`, `host`, `:port` or a bare port."""
    text = str(text).strip()
    return Listen(*_split(f":{text}" if text.lstrip("-").isdigit() else text))


def _split(text: str) -> tuple[str, int | None]:
    text = text.strip()
    if not text:
        raise _bad(text, "it is empty")
    if not text.isprintable() or " " in text:
        raise _bad(text, "it holds a space or a control character")
    if "/" in text:
        raise _bad(text, "write host:port, not a URL or a path")
    port: str | None = None
    if bracketed := re.fullmatch(r"\[([^\]]*:[^\]]*)\](?::(.*))?", text):
        host, port = bracketed.groups()
    elif text.count(":") == 1:
        host, port = text.split(":")
    else:
        host = text
    if port is not None and not (re.fullmatch(r"[0-9]{1,5}", port) and int(port) <= 65535):
        raise _bad(text, "the port must be a number up to 65535")
    return _canonical(host, text), None if port is None else int(port)


def _canonical(host: str, text: str) -> str:
    if host in ("", "*"):
        return ""
    if ip := _ip(host):
        return str(ip)
    if ":" in host:
        raise _bad(text, "write host:port, or [IPv6]:port")
    try:
        name = host.encode("idna").decode().lower()
    except UnicodeError:
        name = ""
    labels = name.removesuffix(".").split(".")
    if _NUMBER.fullmatch(labels[-1]) or (len(labels) == 4 and all(map(str.isdigit, labels[:3]))):
        raise _bad(text, "an IPv4 address is four numbers from 0 to 255, without leading zeros")
    if len(name) > 253 or not all(map(_LABEL.fullmatch, labels)):
        raise _bad(text, "a host name is made of letters, digits, '-' and '_', with single dots between")
    return name


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    if isinstance(ip, ipaddress.IPv4Address):
        return ip
    # ipaddress takes any text at all as the interface after a "%".
    return (ip.ipv4_mapped or ip) if re.fullmatch(r"[\w.-]*", ip.scope_id or "") else None


def _bad(text: str, why: str) -> UsageError:
    shown = text if len(text) <= 80 else text[:77] + "..."
    return UsageError(f"bad address {shown!r}: {why}")
