"""Takes a port, and runs a web application on it."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from evit_jax.errors import EvitError
from evit_jax.search.bodies import SLOWEST_RATE, STALL_SECONDS

HEADER_SECONDS = 20


class _Impatient(H11Protocol):
    """Closes a connection that has brought no whole header for `HEADER_SECONDS`.

    Uvicorn's own timer starts only after an answer, and any byte cancels it for good.
    """

    _timer: asyncio.TimerHandle | None = None
    _received = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wait()

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._wait()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._timer:
            self._timer.cancel()

    def _wait(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._received = self.loop.call_later(HEADER_SECONDS, self._give_up), 0

    def _give_up(self) -> None:
        if self.cycle and not self.cycle.response_complete:
            return
        # No header is so long: this is the rest of a refused body, whose sender has yet to read the answer.
        if self._received > HEADER_SECONDS * SLOWEST_RATE:
            self._wait()
        else:
            self.transport.close()


def bind(host: str, port: int, flags: str) -> socket.socket:
    """A socket that holds the port but refuses connections, so that nobody waits on a server not ready.

    `flags` are those by which the user can choose another.
    """
    if not 0 <= port <= 65535:
        raise EvitError(f"there is no port {port}: give one from 0 to 65535")
    # asyncio turns Nagle's algorithm off, which saves 40 ms an answer, only if the protocol is named.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # The system then drops a client that has stopped taking its answer.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_SECONDS * 1000)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise EvitError(
            f"cannot listen on {host}, port {port} ({error.strerror}): choose another {flags}"
        ) from error
    return listener


def run(app: ASGIApp, listener: socket.socket, on_ready: Callable[[int], None], **options: Any) -> None:
    """Serves until interrupted. `on_ready` is given the port, and `options` are uvicorn's."""
    server = uvicorn.Server(configured(app, **options))
    listener.listen(server.config.backlog)
    on_ready(listener.getsockname()[1])
    server.run([listener])


def configured(app: ASGIApp, **options: Any) -> uvicorn.Config:
    # Uvicorn's own log has the query string, which can hold a token or what is searched for.
    return uvicorn.Config(
        app, http=_Impatient, ws="none", proxy_headers=False, access_log=False, log_level="warning", **options
    )
