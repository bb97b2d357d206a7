"""Hosts a shielded gallery on the search server."""

import io
from pathlib import Path
from typing import Any

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Depends, FastAPI, Request, Response

from evit_base.errors import EvitError
from evit_jax.search.web import RAW_BODY, can_read, read_body
from evit_jax.shield.ckks import load_public
from evit_jax.shield.files import Reader, open_gallery, read_manifest
from evit_jax.shield.matching import QUERIES_A_PASS, write_scores

MAX_BODY_BYTES = 32 << 20
_NAME = "the server's gallery"


def mount(app: FastAPI, gallery: Path, public: Path) -> None:
    """Adds `GET /shield`, `GET /shield/legend` and `POST /shield/match`, which follow later enrolments."""
    key = load_public(public)
    with open_gallery(gallery, key.fingerprint, key.name):
        key = key._replace(name="the server's")
    router = APIRouter(prefix="/shield", dependencies=[Depends(can_read)])
    # SEAL holds the interpreter's lock, so a second search at once would only take more memory.
    turn = CapacityLimiter(1)

    @router.get("")
    def describe() -> dict[str, Any]:
        """The shielded gallery's key fingerprint, scheme, dimensions, number of items and legend's name."""
        manifest = read_manifest(gallery, key.fingerprint, key.name, _NAME)
        return {
            "key": manifest.key,
            "scheme": key.scheme.name,
            "dim": manifest.space.dim,
            "items": manifest.items,
            "legend": manifest.legend,
        }

    @router.get("/legend", response_class=_Bytes)
    def legend() -> Response:
        """The sealed file that tells the gallery's owner how to search it. Empty if there is none."""
        with open_gallery(gallery, key.fingerprint, key.name, _NAME) as opened:
            return _Bytes(opened.sealed_legend())

    def answer(body: bytes) -> bytes:
        queries, scores = Reader(io.BytesIO(body), "queries", "the request"), io.BytesIO()
        if queries.count("queries") > QUERIES_A_PASS:
            raise EvitError(f"a request holds at most {QUERIES_A_PASS} queries: send them in parts")
        with open_gallery(gallery, key.fingerprint, key.name, _NAME) as opened:
            write_scores(scores, opened, queries, key)
        return scores.getvalue()

    @router.post("/match", openapi_extra=RAW_BODY, response_class=_Bytes)
    async def match(request: Request) -> Response:
        """Takes a file of `evit shield query`, and answers with one for `evit shield reveal`."""
        body = await read_body(request, MAX_BODY_BYTES)
        return _Bytes(await to_thread.run_sync(answer, body, limiter=turn))

    app.include_router(router)


class _Bytes(Response):
    media_type = "application/octet-stream"
