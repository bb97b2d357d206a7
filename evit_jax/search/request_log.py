"""Logs each request of a web application, and never a token."""

import logging
import select
import sys
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from urllib.parse import quote, unquote_to_bytes

from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger(__name__)

_LONGEST = 512


class RequestLog:
    """Wraps `app`. A line has the time, client, method, path, status, bytes in and out, and duration.

    Headers and the query string are left out, and any of `tokens` that a client put elsewhere is masked.
    """

    def __init__(self, app: ASGIApp, tokens: Iterable[str] = ()) -> None:
        self._app, self._dropped = app, 0
        # This log is what fills a pipe, so it must not leave the server's other messages to wait on one.
        for name in ("evit_jax.search.server", "uvicorn.error"):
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
        return quote(text, "/*")[:_LONGEST] or "-"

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
