"""Shapes the links between local peers in user space, with no root.

Each peer dials through an HTTP CONNECT proxy of its own, so the relay knows both ends of every connection.
A blocked direction goes silent, as when packets are dropped: nothing is reset, and data resumes on healing.
"""

import asyncio
import contextlib
import re
import socket
import threading
from functools import partial

from peer.lab.scenario import Fault

READ_SIZE = 1 << 16
MOST_IN_FLIGHT = 64  # reads, in one direction of one connection
RECHECK = 0.02
QUEUE_SECONDS = 0.01  # a capped link moves in slices of this long, so that connections share it


class Relay:
    def __init__(self, ports: list[int]) -> None:
        self.faults: tuple[Fault, ...] = ()  # those in force; replaced, never changed
        self._peer_at = {port: index for index, port in enumerate(ports)}
        self._free_at = [0.0] * len(ports)
        self._listeners = [socket.create_server(("127.0.0.1", 0), backlog=512) for _ in ports]
        self.proxies = [f"http://127.0.0.1:{listener.getsockname()[1]}" for listener in self._listeners]
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), name="relay", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        self._thread.join()

    async def _serve(self) -> None:
        servers = [
            await asyncio.start_server(partial(self._connect, index), sock=listener)
            for index, listener in enumerate(self._listeners)
        ]
        while not self._stopping.is_set():
            await asyncio.sleep(0.05)
        for server in servers:
            server.close()

    def _blocked(self, source: int, target: int) -> bool:
        for fault in self.faults:
            if fault.kind == "drop" and source in fault.groups[0] and target in fault.groups[1]:
                return True
            if fault.kind == "partition" and any(
                (source in side) != (target in side) for side in fault.groups
            ):
                return True
        return False

    def _amounts(self, kind: str, peer: int) -> list[float]:
        return [fault.amount for fault in self.faults if fault.kind == kind and peer in fault.groups[0]]

    async def _connect(self, source: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.suppress(OSError, EOFError, asyncio.CancelledError))
            stack.callback(writer.close)
            request = re.match(rb"CONNECT 127\.0\.0\.1:(\d+) ", await reader.readuntil(b"\r\n\r\n"))
            if request is None or (target := self._peer_at.get(int(request[1]))) is None:
                return
            if source != target and self._amounts("nat", target):
                await reader.read()  # no answer, until the dialler gives up
                return
            while self._blocked(source, target) or self._blocked(target, source):
                await asyncio.sleep(RECHECK)
                if reader.at_eof():
                    return
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", int(request[1]))
            stack.callback(far_writer.close)
            writer.write(b"HTTP/1.0 200 OK\r\n\r\n")
            await asyncio.gather(
                self._carry(source, target, reader, far_writer),
                self._carry(target, source, far_reader, writer),
            )

    async def _carry(
        self, source: int, target: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        loop = asyncio.get_running_loop()
        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(MOST_IN_FLIGHT)

        async def take() -> None:
            data = b"start"
            while data:
                rate = min(self._amounts("bandwidth", source), default=None)
                try:
                    data = await reader.read(
                        int(min(max(rate * QUEUE_SECONDS, 512), READ_SIZE)) if rate else READ_SIZE
                    )
                except OSError:
                    data = b""
                if rate:
                    self._free_at[source] = (
                        max(self._free_at[source], loop.time() - QUEUE_SECONDS) + len(data) / rate
                    )
                    await asyncio.sleep(self._free_at[source] - loop.time())
                await in_flight.put((loop.time() + sum(self._amounts("delay", source)), data))

        taking = asyncio.create_task(take())
        try:
            data = b"start"
            while data:
                due, data = await in_flight.get()
                if due > loop.time():
                    await asyncio.sleep(due - loop.time())
                while self._blocked(source, target):
                    await asyncio.sleep(RECHECK)
                writer.write(data)
                await writer.drain()
        except OSError:
            pass
        finally:
            taking.cancel()
            writer.close()
