"""The web application around an index.

Other routers can join it. They guard their routes with `access.can_read` or `access.can_write`, read
bodies with `bodies.read_body`, and raise `EvitError` to answer 400 with the cause.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

from anyio import to_thread
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from evit_base.errors import NO_ROOM
from evit_base.text import printable
from evit_jax import __version__
from evit_jax.errors import EvitError
from evit_jax.jpeg.header import MAX_CIPHER_BYTES
from evit_jax.search.part_routes import part_router
from evit_jax.search.parts import SERVED, PartStore
from evit_jax.search.protocol import ConflictError
from evit_jax.search.routes import index_router
from evit_jax.search.tokens import Tokens

if TYPE_CHECKING:
    from evit_jax.search.index import Index

logger = logging.getLogger(__name__)

_TIDY_SECONDS = 10
_LINKED_AT_ONCE = 1024


def create_app(
    index: "Index", tokens: Tokens | None = None, max_body: int = MAX_CIPHER_BYTES, *, rerank: bool = False
) -> FastAPI:
    """The routes of `index`, with its model compiled. With no `tokens`, anyone may read and write.

    With `rerank`, searches are re-ranked unless they say otherwise, and links are found in the background.
    """
    index.open_store()
    try:
        index.upgrade()
    except OSError as error:
        logger.warning("warning: %s: %s; it can be read, but not changed", error.filename, error.strerror)
    index.tidy()
    index.compile()

    @asynccontextmanager
    async def tidying(_: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(_keep_tidy(index, rerank))
        yield
        task.cancel()

    app = base_app(tokens, max_body, lifespan=tidying)
    app.include_router(index_router(index, rerank))
    app.include_router(part_router(PartStore(index.path / SERVED)))
    return app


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
        return _answer(400, str(error))

    @app.exception_handler(ConflictError)
    async def conflict(_: Request, error: ConflictError) -> JSONResponse:
        return _answer(409, str(error))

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


async def _keep_tidy(index: "Index", rerank: bool) -> None:
    compiled = index.fingerprint, index.dim
    while True:
        busy = False
        try:
            await to_thread.run_sync(index.follow)
            if compiled != (compiled := (index.fingerprint, index.dim)):
                await to_thread.run_sync(index.compile)
            await to_thread.run_sync(index.tidy)
            busy = rerank and await to_thread.run_sync(index.link, _LINKED_AT_ONCE)
        except (EvitError, OSError) as error:
            logger.error("%s", error)
        await asyncio.sleep(0 if busy else _TIDY_SECONDS)
