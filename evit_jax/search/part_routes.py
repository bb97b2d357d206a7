"""The HTTP routes that keep a sealed index, which the server cannot read."""

from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request, Response
from pydantic import Field, TypeAdapter, ValidationError

from evit_jax.errors import EvitError
from evit_jax.search.access import can_read, can_write
from evit_jax.search.bodies import RAW_BODY, Problem, read_body
from evit_jax.search.parts import DIGEST, MAX_MANIFEST_BYTES, MAX_PART_BYTES, PartStore, digest_of
from evit_jax.search.protocol import MAX_BATCH

_UPLOAD_SECONDS = 24 * 3600
_PATTERN = f"^{DIGEST}$"
_DIGESTS: TypeAdapter[list[str]] = TypeAdapter(
    Annotated[list[Annotated[str, Field(pattern=_PATTERN)]], Field(max_length=MAX_BATCH)]
)
_DIGESTS_BODY = {
    "requestBody": {"required": True, "content": {"application/json": {"schema": _DIGESTS.json_schema()}}}
}
_READ, _WRITE = [Depends(can_read)], [Depends(can_write)]
Digest = Annotated[str, Path(pattern=_PATTERN)]


def _opaque(data: bytes | None, what: str) -> Response:
    if data is None:
        raise HTTPException(404, f"this server holds no {what}: send it with evit push --index")
    headers = {"X-Content-Type-Options": "nosniff"}
    return Response(data, headers=headers, media_type="application/octet-stream")


def part_router(store: PartStore) -> APIRouter:
    """Storing and fetching the manifest and the parts of one sealed index."""
    router = APIRouter(prefix="/sealed", responses={"4XX": {"model": Problem}})

    @router.get("/manifest", dependencies=_READ, response_class=Response)
    def get_manifest() -> Response:
        """The manifest, as it was sent."""
        return _opaque(store.manifest(), "sealed index")

    @router.put("/manifest", dependencies=_WRITE, openapi_extra=RAW_BODY, status_code=204)
    async def put_manifest(
        request: Request, replaces: Annotated[str, Query(pattern=f"^({DIGEST})?$")] = ""
    ) -> None:
        """Replaces the manifest whose SHA-256 is `replaces`, or answers 409. Parts that it drops go."""
        manifest = await read_body(request, MAX_MANIFEST_BYTES)
        await to_thread.run_sync(store.commit, manifest, replaces or None, _UPLOAD_SECONDS)

    @router.post("/missing", dependencies=_WRITE, openapi_extra=_DIGESTS_BODY)
    async def missing_parts(request: Request) -> list[str]:
        """Of the SHA-256s in the body, those whose parts are absent or damaged."""
        try:
            digests = _DIGESTS.validate_json(await read_body(request, 128 * MAX_BATCH))
        except ValidationError:
            raise EvitError(f"the body must be a JSON list of up to {MAX_BATCH} SHA-256s in hex") from None
        return await to_thread.run_sync(store.missing, digests)

    @router.get("/parts/{digest}", dependencies=_READ, response_class=Response)
    def get_part(digest: Digest) -> Response:
        """A batch or a thumbnail pack."""
        return _opaque(store.part(digest), "sound part with this SHA-256")

    @router.put("/parts/{digest}", dependencies=_WRITE, openapi_extra=RAW_BODY, status_code=204)
    async def put_part(request: Request, digest: Digest) -> None:
        """Stores the body, which must have this SHA-256."""
        part = await read_body(request, MAX_PART_BYTES)
        if digest_of(part) != digest:
            raise EvitError("the body does not have this SHA-256: send it again")
        await to_thread.run_sync(store.put, part)

    return router
