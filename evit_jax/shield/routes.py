"""Hosts a shielded gallery on the search server."""

import io
from pathlib import Path
from typing import Any

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Depends, FastAPI, Request, Response

from evit_jax.errors import EvitError, require_extra
from evit_jax.search.access import can_read
from evit_jax.search.bodies import RAW_BODY, read_body

MAX_BODY_BYTES = 32 << 20
_NAME = "the server's gallery"


def mount(app: FastAPI, gallery: Path, public: Path) -> None:
    """Adds `GET /shield` and `POST /shield/match`. Each request sees the gallery as it then is."""
    require_extra("shield", "tenseal")
    from evit_jax.shield.envelope import Reader
    from evit_jax.shield.gallery import open_gallery, read_manifest
    from evit_jax.shield.matching import QUERIES_A_PASS, write_scores
    from evit_jax.shield.schemes import load_public

    key = load_public(public)
    with open_gallery(gallery, key.fingerprint, key.name):
        key = key._replace(name="the server's")
    router = APIRouter(prefix="/shield", dependencies=[Depends(can_read)])
    # SEAL holds the interpreter's lock, so a second search at once would only take more memory.
    turn = CapacityLimiter(1)

    @router.get("")
    def describe() -> dict[str, Any]:
        """The shielded gallery's key fingerprint, scheme, dimensions and number of items."""
        manifest = read_manifest(gallery, key.fingerprint, key.name, _NAME)
        return {
            "key": manifest.key,
            "scheme": key.scheme.name,
            "dim": manifest.space.dim,
            "items": manifest.items,
        }

    def answer(body: bytes) -> bytes:
        queries, scores = Reader(io.BytesIO(body), "queries", "the request"), io.BytesIO()
        if queries.count("queries") > QUERIES_A_PASS:
            raise EvitError(f"a request holds at most {QUERIES_A_PASS} queries: send them in parts")
        with open_gallery(gallery, key.fingerprint, key.name, _NAME) as opened:
            write_scores(scores, opened, queries, key)
        return scores.getvalue()

    @router.post("/match", openapi_extra=RAW_BODY, response_class=_Scores)
    async def match(request: Request) -> Response:
        """Takes a file of `evit shield query`, and answers with one for `evit shield reveal`."""
        body = await read_body(request, MAX_BODY_BYTES)
        return _Scores(await to_thread.run_sync(answer, body, limiter=turn))

    app.include_router(router)


class _Scores(Response):
    media_type = "application/octet-stream"
