"""The HTTP routes of an index."""

from collections.abc import AsyncIterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from evit_base.workers import usable_cores
from evit_jax.jpeg.header import HEADER_BYTES, read_header
from evit_jax.search.access import can_read
from evit_jax.search.bodies import RAW_BODY, Problem, stream_body
from evit_jax.search.file_routes import image_router, inventory_router, trash_router
from evit_jax.search.parts import SERVED, PartStore
from evit_jax.search.protocol import API_VERSION, MAX_K

if TYPE_CHECKING:
    from evit_jax.search.index import Index

_READ = [Depends(can_read)]


class Result(BaseModel):
    id: str
    score: float


def index_router(index: "Index", rerank: bool = False) -> APIRouter:
    """Searching `index`, and adding, fetching and deleting its images. `rerank` is a search's default."""
    router = APIRouter(responses={"4XX": {"model": Problem}})
    searches = CapacityLimiter(usable_cores())

    @router.post("/search", dependencies=_READ, openapi_extra=RAW_BODY, response_model=list[Result])
    async def search(
        request: Request, k: Annotated[int, Query(ge=1, le=MAX_K)] = 10, rerank: bool = rerank
    ) -> Response:
        """The `k` images most like the cipher JPEG in the body, best first."""
        jpeg = await _jpeg_part(stream_body(request))
        hits = await to_thread.run_sync(partial(index.search, jpeg, k, rerank=rerank), limiter=searches)
        return JSONResponse([hit._asdict() for hit in hits])

    @router.get("/info", dependencies=_READ)
    def info(request: Request) -> dict[str, Any]:
        """How to encrypt a query for this index, its size, and the server's limits."""
        index.follow()
        return {
            "api": API_VERSION,
            "store": index.store_id,
            "images": len(index),
            "sealed_files": index.sealed_files,
            "trash": index.trash_files,
            "sealed_index": PartStore(index.path / SERVED).digest(),
            "model": index.fingerprint,
            "dim": index.dim,
            **vars(index.query_tags),
            "uses_positions": index.model.config.uses_positions,
            "rerank": rerank,
            "max_k": MAX_K,
            "max_body": request.app.state.max_body,
        }

    for routes in (inventory_router, image_router, trash_router):
        router.include_router(routes(index))
    return router


async def _jpeg_part(pieces: AsyncIterator[bytes]) -> bytes:
    """A query may be a whole cipher file, whose sealed original need not be held in memory."""
    head, wanted = bytearray(), None
    async for piece in pieces:
        if wanted is None or len(head) < wanted:
            head += piece
        if wanted is None and len(head) >= HEADER_BYTES:
            wanted = read_header(bytes(head)).jpeg_length
    return bytes(head[:wanted])
