"""Reads raw request bodies within a size limit, on any router of `base_app`."""

import asyncio
import time
from collections.abc import AsyncIterator

from fastapi import HTTPException, Request
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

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


class Problem(BaseModel):
    detail: str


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
