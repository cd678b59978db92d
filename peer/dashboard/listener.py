"""A small read-only HTTP server, with bounds on its threads, on a request's size and on its time."""

import contextlib
import io
import ipaddress
import os
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import urlsplit

from peer.errors import UsageError
from peer.text import log

MOST_CONNECTIONS = 32
REQUEST_BYTES = 32 * 1024  # other programs on localhost leave large cookies
REQUEST_SECONDS = 5.0
REPLY_SECONDS = 30.0
PRIVATE_DOMAINS = (".localhost", ".local", ".internal")  # nobody can register these

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}

# From a path and a query to a content type and a body; None if there is no such page.
Pages = Callable[[str, str], tuple[str, bytes] | None]


class Listener(socketserver.ThreadingMixIn, socketserver.TCPServer):
    allow_reuse_address = os.name == "posix"  # a restart must not wait out its old connections
    daemon_threads = True
    request_queue_size = MOST_CONNECTIONS
    timeout = 0

    def __init__(self, host: str, port: int, pages: Pages) -> None:
        self.host, self.pages = host, pages
        self._places = threading.Semaphore(MOST_CONNECTIONS)
        try:
            everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
            found = socket.getaddrinfo(host or everywhere, port, type=socket.SOCK_STREAM)
            self.address_family, *_, address = min(found, key=lambda entry: entry[0])  # IPv4 first
            super().__init__(address, _Request)  # type: ignore[arg-type]
        except OSError as error:
            where = f"port {port} of {host or 'this machine'}"
            raise UsageError(f"http: cannot listen on {where}: {error.strerror or error}") from None
        self.socket.setblocking(False)

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            return super().get_request()
        except OSError:
            time.sleep(0.1)  # out of descriptors, the same connection would wake us at once, for ever
            raise

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._places.acquire(blocking=False)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._places.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], OSError):  # clients may go away
            log.exception("the dashboard could not answer a request")


class _Request(BaseHTTPRequestHandler):
    server: Listener
    default_request_version = "HTTP/1.0"
    error_content_type = "text/plain; charset=utf-8"
    error_message_format = "%(code)d %(explain)s\n"

    def handle(self) -> None:
        deadline, head = time.monotonic() + REQUEST_SECONDS, b""
        while b"\n\r\n" not in head and b"\n\n" not in head:
            if len(head) >= REQUEST_BYTES or (left := deadline - time.monotonic()) <= 0:
                return
            self.connection.settimeout(left)
            if not (more := self.connection.recv(REQUEST_BYTES - len(head))):
                return
            head += more
        self.connection.settimeout(REPLY_SECONDS)
        self.rfile.close()
        self.rfile = io.BytesIO(head)
        self.handle_one_request()

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if self._is_rebound(path):
            self.send_error(
                HTTPStatus.FORBIDDEN, explain="Use localhost, an IP address, or the name in `http`."
            )
        elif (page := self.server.pages(path, query)) is None:
            self.send_error(HTTPStatus.NOT_FOUND)
        else:
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", page[0])
            self.send_header("Content-Length", str(len(page[1])))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(page[1])

    do_HEAD = do_GET

    def end_headers(self) -> None:
        for header in HEADERS.items():
            self.send_header(*header)
        super().end_headers()

    def version_string(self) -> str:
        return "peer"

    def log_message(self, format: str, *args: Any) -> None:
        """No access lines."""

    def _is_rebound(self, path: str) -> bool:
        """A web site could point its own name at us, and read these pages through a visitor's browser.

        A container's port that is published on loopback is open to that too, so every interface is guarded.
        """
        here = ipaddress.ip_address(self.connection.getsockname()[0])
        if path == "/metrics" and not (getattr(here, "ipv4_mapped", None) or here).is_loopback:
            return False  # scrapers use whatever name they discovered
        with contextlib.suppress(ValueError):
            name = (urlsplit(f"//{self.headers.get('Host', 'localhost')}").hostname or "").rstrip(".")
            private = name and ("." not in name or name.endswith(PRIVATE_DOMAINS))
            if not private and name not in (self.server.host, socket.gethostname().lower()):
                ipaddress.ip_address(name)
            return False
        return True
