"""A search page on loopback: the routes that its script calls, and the guard in front of them."""

import hmac
import re
import secrets
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from anyio import to_thread
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evit_base.errors import EvitError, explained, printable
from evit_jax.cipher.keys import Key
from evit_jax.client.results import card_of, date_of, open_photo, query_card
from evit_jax.client.sealed.index import Filter, SealedIndex
from evit_jax.client.search import KeylessIndex, is_outage, open_index
from evit_jax.jpeg.header import MAX_CIPHER_BYTES
from evit_jax.search import web
from evit_jax.search.protocol import Hit
from evit_jax.search.web import base_app, read_body

MAX_RESULTS, LARGE_SIDE = 300, 2048
_HOST, _SHUTDOWN_SECONDS = "127.0.0.1", 2
_PAGE = {file.name: file for file in (files(__package__) / "page").iterdir()}
# Named here because some systems' own tables call a script plain text, which a browser refuses to run.
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = Headers(
    {
        "Cache-Control": "no-store",
        "Content-Security-Policy": _POLICY,
        "Cross-Origin-Opener-Policy": "same-origin",
        "Cross-Origin-Resource-Policy": "same-origin",
        "Referrer-Policy": "no-referrer",
        "X-Content-Type-Options": "nosniff",
    }
).raw
# Any port, since a tunnel may bring the page to another.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?", re.IGNORECASE)


def browse(
    place: str | Path, key: Key, port: int = 0, *, on_ready: Callable[[str], None], **options: Any
) -> None:
    """Serves a search page for the index in a folder or behind a URL, until interrupted.

    Args:
        place: The index, of either kind.
        key: The owner's key, or for a keyless index a share file's keys.
        port: 0 takes any free one.
        on_ready: Given the page's link, with which anyone on this machine can see every photo.
        options: For `open_index`.
    """
    with web.bind(_HOST, port, "--port") as listener, open_index(place, key, **options) as index:
        app, path = create_app(index, key)
        web.run(
            app,
            listener,
            lambda taken: on_ready(f"http://{_HOST}:{taken}{path}"),
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )


def create_app(index: SealedIndex | KeylessIndex, key: Key) -> tuple[ASGIApp, str]:
    """The application over an open index, and the fresh secret path, `/SECRET/`, at which its page is."""
    # Where OpenTelemetry is set up, FastAPI would report every address, with the secret and the words in it.
    app = base_app(openapi_url=None, telemetry={"exclude": lambda _: True})
    app.include_router(_router(index, key))
    for kind in (EvitError, OSError, 404):
        app.add_exception_handler(kind, _failure)
    secret = secrets.token_urlsafe(32)
    return Guard(app, secret), f"/{secret}/"


async def _failure(request: Request, error: Exception) -> Response:
    if isinstance(error, EvitError | OSError):
        return JSONResponse({"detail": printable(explained(error))}, 502 if is_outage(error) else 400)
    return _dead_end(request.headers, 404, "There is no such page.")


def _dead_end(headers: Headers, status: int, cause: str) -> Response:
    """A page for whoever followed a link, and JSON for the script."""
    if "text/html" in headers.get("accept", ""):
        return HTMLResponse(_PAGE["dead-end.html"].read_text().format(cause=cause), status)
    return JSONResponse({"detail": f"{cause} Open the link that evit browse printed."}, status)


async def _filter(since: str = "", until: str = "", path: str = "") -> Filter | None:
    return Filter(since, until, path, anywhere=True) if since or until or path else None


Where = Annotated[Filter | None, Depends(_filter)]
ImageId = Annotated[str, Query(alias="id")]


def _router(index: SealedIndex | KeylessIndex, key: Key) -> APIRouter:
    """Nothing here touches a disk."""
    router = APIRouter()

    def found(hits: Sequence[Hit], **more: str) -> Response:
        return JSONResponse({"hits": [hit._asdict() for hit in hits], **more})

    @router.get("/about")
    def about() -> dict[str, Any]:
        facts = {"sealed": False, "no_words": index.why_no_words, "max_bytes": MAX_CIPHER_BYTES}
        if isinstance(index, SealedIndex):
            model = printable(index.model_name.rpartition("/")[2])
            facts |= {"sealed": True, "photos": len(index.ids), "model": model}
        return facts

    @router.get("/newest")
    def newest(where: Where) -> Response:
        return JSONResponse({"hits": [{"id": image_id} for image_id in index.newest(where)]})

    @router.get("/search/words")
    def by_words(words: str, where: Where) -> Response:
        return found(index.by_words(words, MAX_RESULTS, where))

    @router.get("/search/like")
    def like(image_id: ImageId, where: Where) -> Response:
        return found(index.like(image_id, MAX_RESULTS, where))

    @router.post("/search/photo")
    async def by_photo(request: Request, where: Where, name: str = "the query") -> Response:
        # The body is the file itself: a form's parser would spool a large one to disk.
        photo = await read_body(request, MAX_CIPHER_BYTES)
        hits = await to_thread.run_sync(index.by_photo, photo, MAX_RESULTS, where, name)
        return found(hits, picture=(await to_thread.run_sync(query_card, name, photo, key)).picture)

    @router.get("/card")
    def card(image_id: ImageId) -> dict[str, str]:
        return index.card(image_id)._asdict()

    @router.get("/large")
    def large(image_id: ImageId) -> dict[str, str]:
        photo = open_photo(image_id, index.fetch(image_id), key)
        return card_of(photo.path, photo.data, date_of(photo), LARGE_SIDE)._asdict()

    @router.get("/original")
    def original(image_id: ImageId) -> Response:
        photo = open_photo(image_id, index.fetch(image_id), key)
        name = printable(photo.path.rpartition("/")[2])
        if photo.header.search_only:
            # Under its photo's own name it would pass for the original.
            name = f"{name.rpartition('.')[0]}.rendition.jpg"
        name = quote(name, safe="")
        headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{name}"}
        return Response(photo.data, headers=headers, media_type="application/octet-stream")

    @router.get("/")
    @router.get("/{name}")
    def page_file(name: str = "index.html") -> Response:
        if name not in _PAGE:
            raise HTTPException(404)
        return Response(_PAGE[name].read_bytes(), media_type=_MEDIA_TYPES[name.rpartition(".")[2]])

    return router


class Guard:
    """Serves `app` under `/secret/` to loopback's own names only, and puts strict headers on every answer.

    The secret is in the path because a browser would send a cookie to every other port of loopback too.
    """

    def __init__(self, app: ASGIApp, secret: str) -> None:
        self._app, self._root = app, f"/{secret}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_strictly(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], *_HEADERS]}
            await send(message)

        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif cause := self._refusal(scope):
            await _dead_end(Headers(scope=scope), 403, cause)(scope, receive, send_strictly)
        else:
            await self._app({**scope, "root_path": self._root}, receive, send_strictly)

    def _refusal(self, scope: Scope) -> str | None:
        # A web page can reach loopback by pointing its own domain there, and then sends that as the host.
        if not _LOOPBACK.fullmatch(Headers(scope=scope).get("host", "")):
            return "This page answers only to the names 127.0.0.1 and localhost."
        wanted = f"{self._root}/".encode()
        if not hmac.compare_digest(scope["path"].encode()[: len(wanted)], wanted):
            return "This link is cut short, or is from an earlier run."
        return None
