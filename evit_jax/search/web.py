"""What any of our web applications needs: tokens, limits on bodies and slow clients, a log and a port.

A router that joins `base_app` guards its routes with `can_read` or `can_write`, reads bodies with
`read_body`, and raises `EvitError` to answer 400 with the cause.
"""

import asyncio
import hmac
import ipaddress
import logging
import select
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterable
from datetime import UTC, datetime
from typing import Annotated, Any
from urllib.parse import quote, unquote_to_bytes

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from evit_base.errors import NO_ROOM, EvitError, printable
from evit_jax import __version__
from evit_jax.jpeg.header import MAX_CIPHER_BYTES
from evit_jax.search.protocol import ConflictError, Tokens

logger = logging.getLogger(__name__)

HEADER_SECONDS = 20
STALL_SECONDS = 60
# A body may fall behind this many bytes a second by `STALL_SECONDS`, and no more.
SLOWEST_RATE = 1024

RAW_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
    }
}
"""A route's `openapi_extra`, to document that its body is a file as it is."""

_LONGEST_LOGGED = 512
_Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def base_app(tokens: Tokens | None = None, max_body: int = MAX_CIPHER_BYTES, **options: Any) -> FastAPI:
    """An application with tokens, a body limit and error answers, and no route but `/health`."""
    # The interactive pages are left out because they load their scripts from a third party.
    app = FastAPI(
        title="evit",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        **options,
    )
    app.state.tokens, app.state.max_body = tokens or {}, max_body

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers once the server is ready. It needs no token."""
        return {"status": "ready"}

    @app.exception_handler(EvitError)
    async def mistake(_: Request, error: EvitError) -> JSONResponse:
        return _answer(409 if isinstance(error, ConflictError) else 400, str(error))

    @app.exception_handler(RequestValidationError)
    async def bad_parameter(_: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        return _answer(422, f"{first['loc'][-1]}: {first['msg']}")

    @app.exception_handler(OSError)
    async def disk_failure(_: Request, error: OSError) -> JSONResponse:
        logger.error("%s", printable(str(error)))
        if error.errno in NO_ROOM:
            return _answer(507, "the server's disk is full, and nothing was changed: free some space there")
        return _answer(503, "the server could not use its disk: its log says why")

    return app


def _answer(status: int, cause: str) -> JSONResponse:
    return JSONResponse({"detail": printable(cause)}, status)


async def can_read(request: Request, credentials: _Credentials) -> bool:
    """Admits any of the server's tokens, and returns whether this one may also write."""
    tokens = request.app.state.tokens
    if not tokens:
        _refuse_public_names(request)
        return True
    given = credentials.credentials.encode() if credentials else b""
    roles = [may_write for token, may_write in tokens.items() if hmac.compare_digest(token.encode(), given)]
    if not roles:
        cause = "this token is not one of the server's" if given else "this server needs a token"
        cure = "give one with --token-file or EVIT_TOKEN, or send 'Authorization: Bearer TOKEN'"
        raise HTTPException(401, f"{cause}: {cure}", {"WWW-Authenticate": "Bearer"})
    return roles[0]


async def can_write(may_write: Annotated[bool, Depends(can_read)]) -> None:
    """Admits read-write tokens."""
    if not may_write:
        raise HTTPException(403, "this token is read-only: use a read-write one")


async def can_erase(request: Request) -> bool:
    """Whether a writer may destroy a file. With no token, that could be any user of the machine."""
    return bool(request.app.state.tokens)


def _refuse_public_names(request: Request) -> None:
    """A web page can reach loopback by pointing its own domain there, and then sends that as the host."""
    name = request.headers.get("host", "").rsplit(":", 1)[0].lower().rstrip(".")
    if "." not in name or name.endswith(".localhost"):
        return
    try:
        ipaddress.ip_address(name)
    except ValueError:
        raise HTTPException(
            403, "a server with no token does not answer to a domain name: use 127.0.0.1, or give it a token"
        ) from None


async def stream_body(request: Request, limit: int | None = None) -> AsyncIterator[bytes]:
    """Yields the body in pieces. Past `limit` or the server's own limit, the answer is 413."""
    most = request.app.state.max_body if limit is None else min(limit, request.app.state.max_body)
    too_large = HTTPException(413, f"the body is over this server's limit of {most:,} bytes")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    size, pieces, patience = 0, request.stream(), float(STALL_SECONDS)
    try:
        while True:
            start = time.monotonic()
            async with asyncio.timeout(patience):
                piece = await anext(pieces, None)
            if piece is None:
                return
            patience = min(STALL_SECONDS, patience - (time.monotonic() - start) + len(piece) / SLOWEST_RATE)
            size += len(piece)
            if size > most:
                raise too_large
            yield piece
    except TimeoutError:
        cause = f"the body stalled for {STALL_SECONDS} seconds, or only trickled: send it again"
        raise HTTPException(408, cause, {"Connection": "close"}) from None
    except ClientDisconnect:
        raise HTTPException(400, "the connection closed before the body ended: send it again") from None


async def read_body(request: Request, limit: int) -> bytes:
    """The whole body, in memory."""
    return b"".join([piece async for piece in stream_body(request, limit)])


class RequestLog:
    """Wraps `app`. A line has the time, client, method, path, status, bytes in and out, and duration.

    Headers and the query string are left out, and any of `tokens` that a client put elsewhere is masked.
    """

    def __init__(self, app: ASGIApp, tokens: Iterable[str] = ()) -> None:
        self._app, self._dropped = app, 0
        # This log is what fills a pipe, so it must not leave the server's other messages to wait on one.
        for name in (__name__, "evit_jax.search.server", "uvicorn.error"):
            logging.getLogger(name).addFilter(_has_room)
        self._tokens = sorted((token.encode() for token in tokens), key=len, reverse=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status, received, sent = time.perf_counter(), 500, 0, 0

        async def receiving() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            return message

        async def sending(message: Message) -> None:
            nonlocal status, sent
            status, sent = message.get("status", status), sent + len(message.get("body", b""))
            await send(message)

        try:
            await self._app(scope, receiving, sending)
        finally:
            self._write(scope, f"{status} {received} {sent} {(time.perf_counter() - start) * 1e3:.0f}ms")

    def _write(self, scope: Scope, outcome: str) -> None:
        if not _has_room():
            self._dropped += 1
            return
        if self._dropped:
            logger.warning("warning: %d requests went unlogged while nothing read the log", self._dropped)
            self._dropped = 0
        path = scope["raw_path"]
        if path.startswith(b"//") or not path.startswith(b"/"):
            # A whole URL, as is sent to a proxy, may begin with a name and a password.
            path = path.rpartition(b"@")[2]
        method, path = self._shown(scope["method"].encode()), self._shown(path.partition(b"#")[0])
        client = scope["client"][0] if scope.get("client") else "-"
        logger.info(
            "%s %s %s %s %s", f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}", client, method, path, outcome
        )

    def _shown(self, sent: bytes) -> str:
        """Percent-encoded, so that it is one word of printable ASCII."""
        text = self._masked(unquote_to_bytes(self._masked(sent)))
        return quote(text, "/*")[:_LONGEST_LOGGED] or "-"

    def _masked(self, text: bytes) -> bytes:
        for token in self._tokens:
            text = text.replace(token, b"***")
        return text


def _has_room(_: logging.LogRecord | None = None) -> bool:
    """False if standard error is a pipe that has filled up, for which the whole server would wait."""
    try:
        return bool(select.select([], [sys.stderr], [], 0)[1])
    except (OSError, ValueError, TypeError):
        return True


class _HeaderTimeout(H11Protocol):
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
        app,
        http=_HeaderTimeout,
        ws="none",
        proxy_headers=False,
        access_log=False,
        log_level="warning",
        **options,
    )
