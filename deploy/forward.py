"""`forward.py NAME PORT URL`: passes connections on PORT to the same port of any live host called NAME.

It keeps to one host while that answers, so that a page shows one peer's history. It ends once the name
has been gone for a while, so that `docker compose up` returns after the run.
"""

import asyncio
import contextlib
import socket
import sys
import time

CONNECT_TIMEOUT = 1.0  # a dead container's address is silent
RESOLVE_EVERY = 0.5
GIVE_UP_AFTER = 30.0

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Forwarder:
    def __init__(self, port: int) -> None:
        self._port = port
        self._hosts: list[str] = []  # the one that last answered comes first
        self._open: dict[asyncio.StreamWriter, str] = {}

    def update(self, hosts: set[str]) -> None:
        kept = [host for host in self._hosts if host in hosts]
        self._hosts = kept + sorted(hosts.difference(kept))
        for writer, host in self._open.items():
            if host not in hosts:  # its last packets may have been lost with its network
                writer.transport.abort()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            host, (answers, requests) = await self._connect()
            self._open[requests] = host
            sending = asyncio.create_task(copy(reader, requests))
            try:
                await copy(answers, writer)
            finally:
                sending.cancel()
                requests.close()
                del self._open[requests]

    async def _connect(self) -> tuple[str, Connection]:
        for host in list(self._hosts):
            with contextlib.suppress(OSError, asyncio.TimeoutError):
                opened = await asyncio.wait_for(asyncio.open_connection(host, self._port), CONNECT_TIMEOUT)
                self._hosts.sort(key=host.__ne__)
                return host, opened
        raise ConnectionError("no host answers")


async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
        writer.write_eof()


async def resolve(name: str) -> set[str]:
    try:
        # With the final dot, a search domain cannot supply a stranger of the same name.
        records = await asyncio.get_running_loop().getaddrinfo(f"{name}.", None, family=socket.AF_INET)
    except OSError:
        return set()
    return {str(record[4][0]) for record in records}


async def main(name: str, port: int) -> None:
    forwarder = Forwarder(port)
    server = await asyncio.start_server(forwarder.serve, "0.0.0.0", port)
    last_seen = time.monotonic()
    with contextlib.closing(server):
        while time.monotonic() - last_seen < GIVE_UP_AFTER:
            if hosts := await resolve(name):
                last_seen = time.monotonic()
            forwarder.update(hosts)
            await asyncio.sleep(RESOLVE_EVERY)
    print(f"no {name} has run for {GIVE_UP_AFTER:.0f} s, so the dashboard closes", file=sys.stderr)


if __name__ == "__main__":
    _, name, port, url = sys.argv
    print(f"watch the swarm at {url}", file=sys.stderr)
    asyncio.run(main(name, int(port)))
