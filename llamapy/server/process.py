"""Listening, and ending in good order."""

import asyncio
import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from ipaddress import ip_address
from types import FrameType

import uvicorn

from ..api import Model
from ..errors import Error
from ..progress import notice
from .app import create_app
from .guard import Access
from .metrics import Metrics
from .pump import Pump
from .refusals import Refusal

WORKERS = 4  # threads that tokenise and compile schemas. Few, since a long text takes much memory
KEEP_ALIVE = 75  # seconds; longer than the 60 for which load balancers commonly keep an idle connection


def listen(
    host: str, port: int, key: str | None, hosts: list[str], origins: list[str]
) -> tuple[socket.socket, Access]:
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise Error("the API key must be printable ASCII, without spaces, and not empty")
    for origin in origins:
        if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
            raise Error(f"the origin {origin!r:.60} must be a scheme and a host, as in http://localhost:3000")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda one: one[0] != socket.AF_INET)
        local = ip_address(address[0]).is_loopback
        if not (local or key):
            raise Error(f"other machines could reach {host}; set LLAMAPY_API_KEY, or give --api-key")
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot listen on {host!r:.60}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    names = {"localhost", "127.0.0.1", "[::1]", _in_url(host), _in_url(str(address[0])), *hosts}
    checked = frozenset(name.lower() for name in names) if local or hosts else None
    return listener, Access(key, checked, frozenset(origins))


def _in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host


async def serve(
    model: Model, name: str, listener: socket.socket, access: Access, queue: int, grace: int
) -> None:
    """Until SIGTERM or Ctrl-C."""
    metrics = Metrics(model.engine)
    with closing(Pump(model.engine, metrics, queue)) as pump, ThreadPoolExecutor(WORKERS) as workers:
        config = uvicorn.Config(
            create_app(model, name, access, pump, metrics, workers),
            http="h11",  # which limits the size of headers
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,  # a URL could hold a prompt
            proxy_headers=False,  # a client's address must stay that of its connection
            timeout_keep_alive=KEEP_ALIVE,
        )
        await _Server(config, pump, grace).serve([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, pump: Pump, grace: int) -> None:
        super().__init__(config)
        self._pump, self._grace, self._loop = pump, grace, asyncio.get_running_loop()
        pump.hang_up = self._hang_up

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for host, port, *_ in (listener.getsockname() for listener in sockets or ()):
            notice(f"serving at http://{_in_url(host)}:{port}/v1")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn then stops listening, and waits for the connections. A second signal ends the wait."""
        delay = 0 if self.should_exit else self._grace
        self._loop.call_soon_threadsafe(self._loop.call_later, delay, self._cut)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks:
            notice(f"stopping: running requests have {self._grace} s to finish; Ctrl-C ends them now")
        await super().shutdown(sockets)

    def _cut(self) -> None:
        self._pump.fail_all(Refusal("the server is stopping", status=503))
        self._loop.call_later(1, self._hang_up)
        self._loop.call_later(4, os._exit, 1)  # a thread that compiles a schema cannot be stopped

    def _hang_up(self, client: object = None) -> None:
        """On one client, or on all that are left: those neither read their reply nor finish their request."""
        for connection in list(self.server_state.connections):
            if client in (None, connection.client):  # type: ignore[union-attr]
                connection.transport.abort()
