"""This machine's IP addresses."""

import ipaddress
import socket

import ifaddr

from peer.address import Address

# Every host is one more address for each other peer to try.
MAX_HOSTS = 8


def interfaces() -> list[list[str]]:
    """The IP addresses of each network interface."""
    return [
        [ip.ip if isinstance(ip.ip, str) else ip.ip[0] for ip in adapter.ips]
        for adapter in ifaddr.get_adapters()
    ]


def local_hosts(listen_host: str) -> list[str]:
    """The IP addresses at which others can reach a server bound to `listen_host`, best first.

    A host name is looked up, which can block.
    """
    bound = Address(listen_host, 0)
    if bound.is_wildcard:
        hosts = [host for interface in interfaces() for host in interface]
    elif bound.is_ip:
        return [listen_host]
    else:
        try:
            hosts = [str(info[4][0]) for info in socket.getaddrinfo(listen_host, 0, type=socket.SOCK_STREAM)]
        except (OSError, UnicodeError):
            return []
    ips = sorted(map(ipaddress.ip_address, dict.fromkeys(hosts)), key=lambda ip: ip.version)
    ips = [ip for ip in ips if not ip.is_link_local and (ip.version == 4 or listen_host != "0.0.0.0")]
    return [str(ip) for ip in [ip for ip in ips if not ip.is_loopback] or ips][:MAX_HOSTS] or ["127.0.0.1"]
