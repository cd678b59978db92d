"""A slow internet between network namespaces, with no way out.

Each site has a TUN device, and a thread here carries packets between them late. Unlike netem, which many
kernels lack, this needs only the `tun` driver. The kernel's token bucket caps each site's rate.
"""

import collections
import contextlib
import fcntl
import os
import secrets
import select
import socket
import struct
import threading
import time

from checking import run

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
DESTINATION = slice(16, 20)  # in an IPv4 header
PUBLIC_PREFIX = "10.99.0."


class Internet:
    def __init__(self, cleanup: contextlib.ExitStack, round_trip: float, megabits: float) -> None:
        self.cut_off: set[str] = set()  # sites whose packets are dropped, both ways
        self._cleanup = cleanup
        self._delay, self._megabits = round_trip / 2, megabits
        self._prefix = f"peer-{secrets.token_hex(3)}"
        self._sites: dict[int, str] = {}
        self._routes: dict[bytes, int] = {}

    def namespace(self, site: str) -> str:
        return f"{self._prefix}-{site}"

    def add(self, site: str, behind_nat: bool) -> str:
        """Make the site's namespace, and return its public address."""
        address, edge = f"{PUBLIC_PREFIX}{len(self._sites) + 1}", f"{site}-router" if behind_nat else site
        self._add_namespace(edge)
        device = os.open("/dev/net/tun", os.O_RDWR)
        self._cleanup.callback(os.close, device)
        fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", self._prefix.encode(), IFF_TUN | IFF_NO_PI))
        run("ip", "link", "set", self._prefix, "netns", self.namespace(edge), "name", "wan")
        self._configure(
            edge,
            f"ip address add {address}/24 dev wan",
            "ip link set wan up",
            f"tc qdisc add dev wan root tbf rate {self._megabits}mbit burst 16kb latency 150ms",
        )
        if behind_nat:
            self._add_home_network(site, edge)
        self._sites[device], self._routes[socket.inet_aton(address)] = site, device
        return address

    def start(self) -> None:
        stopping = threading.Event()
        thread = threading.Thread(target=self._carry, args=(stopping,), daemon=True)
        thread.start()
        self._cleanup.callback(thread.join)
        self._cleanup.callback(stopping.set)

    def _add_namespace(self, site: str) -> None:
        run("ip", "netns", "add", self.namespace(site))
        self._cleanup.callback(run, "ip", "netns", "delete", self.namespace(site))
        self._configure(site, "ip link set lo up")

    def _add_home_network(self, site: str, router: str) -> None:
        self._add_namespace(site)
        self._configure(
            router,
            f"ip link add lan type veth peer name eth0 netns {self.namespace(site)}",
            "ip address add 192.168.99.1/24 dev lan",
            "ip link set lan up",
            "echo 1 > /proc/sys/net/ipv4/ip_forward",
            "nft 'add table nat; add chain nat out { type nat hook postrouting priority 100; }'",
            "nft add rule nat out oifname wan masquerade",
        )
        self._configure(
            site,
            "ip address add 192.168.99.2/24 dev eth0",
            "ip link set eth0 up",
            "ip route add default via 192.168.99.1",
        )

    def _configure(self, site: str, *commands: str) -> None:
        run("ip", "netns", "exec", self.namespace(site), "sh", "-ec", "\n".join(commands))

    def _carry(self, stopping: threading.Event) -> None:
        in_flight: collections.deque[tuple[float, int, bytes]] = collections.deque()
        while not stopping.is_set():
            pause = max(in_flight[0][0] - time.monotonic(), 0) if in_flight else 0.1
            for source in select.select(list(self._sites), [], [], pause)[0]:
                packet = os.read(source, 1 << 16)
                target = self._routes.get(packet[DESTINATION]) if packet[0] >> 4 == 4 else None
                if target is not None and self.cut_off.isdisjoint((self._sites[source], self._sites[target])):
                    in_flight.append((time.monotonic() + self._delay, target, packet))
            while in_flight and in_flight[0][0] <= time.monotonic():
                _, target, packet = in_flight.popleft()
                os.write(target, packet)
