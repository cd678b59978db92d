"""Carries IP packets between TUN devices, a fixed time late, since not every kernel has netem."""

import fcntl
import os
import select
import socket
import struct
import sys
import time
from collections import deque
from contextlib import suppress

from benchmarks.race.job import address

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000


def open_device(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    return device


def carry(peers: int, seconds: float) -> None:
    """Runs until standard input closes."""
    devices = {socket.inet_aton(address(rank)): open_device(f"port{rank}") for rank in range(peers)}
    in_flight: deque[tuple[float, int, bytes]] = deque()
    print("ready", flush=True)
    while True:
        wait = max(in_flight[0][0] - time.monotonic(), 0) if in_flight else None
        for source in select.select([0, *devices.values()], [], [], wait)[0]:
            if source == 0:
                return
            with suppress(OSError):  # a device that is not up yet
                packet = os.read(source, 1 << 16)
                if packet[0] >> 4 == 4 and (target := devices.get(packet[16:20])):
                    in_flight.append((time.monotonic() + seconds, target, packet))
        while in_flight and in_flight[0][0] <= time.monotonic():
            with suppress(OSError):
                os.write(*in_flight.popleft()[1:])


if __name__ == "__main__":
    carry(int(sys.argv[1]), float(sys.argv[2]))
