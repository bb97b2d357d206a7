"""The page's web application: its files, and the routes that its script calls."""

import secrets
from collections.abc import Sequence
from importlib.resources import files
from typing import Annotated, Any
from urllib.parse import quote

from anyio import to_thread
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp

from evit_base.errors import explained
from evit_base.text import printable
from evit_jax.cipher.keys import Key
from evit_jax.client.browse.guard import Guard
from evit_jax.client.browse.library import KeylessLibrary, Library, SealedLibrary, is_outage
from evit_jax.client.sealed.filters import Filter
from evit_jax.client.sealed.index import SealedIndex
from evit_jax.client.search import Searchable
from evit_jax.errors import EvitError
from evit_jax.jpeg.header import MAX_CIPHER_BYTES
from evit_jax.search.bodies import read_body
from evit_jax.search.protocol import Hit
from evit_jax.search.server import base_app

# Named here because some systems' own tables call a script plain text, which a browser refuses to run.
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


def create_app(index: SealedIndex | Searchable, key: Key) -> tuple[ASGIApp, str]:
    """The application over an open index, and the fresh secret path, `/SECRET/`, at which its page is."""
    library = SealedLibrary(index, key) if isinstance(index, SealedIndex) else KeylessLibrary(index, key)
    # Where OpenTelemetry is set up, FastAPI would report every address, with the secret and the words in it.
    app = base_app(openapi_url=None, telemetry={"exclude": lambda _: True})
    app.include_router(_library_router(library))
    app.include_router(_page_router())
    for kind in (EvitError, OSError):
        app.add_exception_handler(kind, _failure)

    secret = secrets.token_urlsafe(32)
    return Guard(app, secret), f"/{secret}/"


async def _failure(_: Request, error: Exception) -> Response:
    return JSONResponse({"detail": printable(explained(error))}, 502 if is_outage(error) else 400)


async def _filter(since: str = "", until: str = "", path: str = "") -> Filter | None:
    return Filter(since or None, until or None, path or None) if since or until or path else None


Where = Annotated[Filter | None, Depends(_filter)]
ImageId = Annotated[str, Query(alias="id")]


def _library_router(library: Library) -> APIRouter:
    router = APIRouter()

    @router.get("/about")
    def about() -> dict[str, Any]:
        return library.about() | {"max_bytes": MAX_CIPHER_BYTES}

    @router.get("/newest")
    def newest(where: Where) -> Response:
        return JSONResponse({"hits": [{"id": image_id} for image_id in library.newest(where)]})

    @router.get("/search/words")
    def by_words(words: str, where: Where) -> Response:
        return _found(library.by_words(words, where))

    @router.get("/search/like")
    def like(image_id: ImageId, where: Where) -> Response:
        return _found(library.like(image_id, where))

    @router.post("/search/photo")
    async def by_photo(request: Request, where: Where, name: str = "the query") -> Response:
        # The body is the file itself: a form's parser would spool a large one to disk.
        photo = await read_body(request, MAX_CIPHER_BYTES)
        picture = await to_thread.run_sync(library.preview, name, photo)
        return _found(await to_thread.run_sync(library.by_photo, photo, where), picture=picture)

    @router.get("/card")
    def card(image_id: ImageId) -> dict[str, str]:
        return library.card(image_id)

    @router.get("/original")
    def original(image_id: ImageId) -> Response:
        photo = library.original(image_id)
        name = printable(photo.path.rpartition("/")[2])
        if photo.header.search_only:
            # Under its photo's own name it would pass for the original.
            name = f"{name.rpartition('.')[0]}.rendition.jpg"
        name = quote(name, safe="")
        headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{name}"}
        return Response(photo.data, headers=headers, media_type="application/octet-stream")

    return router


def _found(hits: Sequence[Hit], **more: str) -> Response:
    return JSONResponse({"hits": [hit._asdict() for hit in hits], **more})


def _page_router() -> APIRouter:
    router = APIRouter()
    page = {file.name: file for file in (files(__package__) / "page").iterdir()}

    @router.get("/")
    @router.get("/{name}")
    def page_file(name: str = "index.html") -> Response:
        if name not in page:
            raise HTTPException(404, "there is no such page: open the link that evit browse printed")
        return Response(page[name].read_bytes(), media_type=_MEDIA_TYPES[name.rpartition(".")[2]])

    return router
