"""The HTTP routes that store, list, check and hand out cipher files."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO, Literal
from urllib.parse import unquote_to_bytes

from anyio import CancelScope, CapacityLimiter, to_thread
from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field, TypeAdapter, ValidationError
from starlette.convertors import PathConvertor, register_url_convertor

from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import MAX_ID_BYTES, check_id
from evit_jax.search.access import can_read, can_write
from evit_jax.search.arrival import Arrival
from evit_jax.search.bodies import RAW_BODY, read_body, stream_body
from evit_jax.search.parts import DIGEST
from evit_jax.search.protocol import MAX_BATCH
from evit_jax.search.soundness import RottenError

if TYPE_CHECKING:
    from evit_jax.search.index import Index

_WRITERS, _CHECKERS = 64, 4
_PIECE_BYTES = 1 << 18
_BY_ID: TypeAdapter[dict[str, str]] = TypeAdapter(Annotated[dict[str, str], Field(max_length=MAX_BATCH)])
_BY_ID_BODY = {
    "requestBody": {"required": True, "content": {"application/json": {"schema": _BY_ID.json_schema()}}}
}
_READ, _WRITE = [Depends(can_read)], [Depends(can_write)]
_IMAGE = "/images/{image_id:anything}"
Limit = Annotated[int, Query(ge=1, le=MAX_BATCH)]


class _Anything(PathConvertor):
    """Matches newlines too, so that such an id is refused with the cause."""

    regex = r"[\s\S]*"


register_url_convertor("anything", _Anything())


async def _image_id(request: Request, image_id: Annotated[str, Path()]) -> str:
    # The router turns bytes that are not UTF-8 into U+FFFD, which would make one id of several,
    # so the id is read again from the path as it was sent.
    path = unquote_to_bytes(request.scope["raw_path"]).decode(errors="surrogateescape")
    return check_id(path.partition("/images/")[2])


ImageId = Annotated[str, Depends(_image_id)]


def inventory_router(index: "Index") -> APIRouter:
    """What `index` holds, and whether that is sound."""
    router, checkers = APIRouter(), CapacityLimiter(_CHECKERS)

    @router.get("/images", dependencies=_READ)
    def list_images(after: str = "", limit: Limit = MAX_BATCH) -> list[str]:
        """Ids in order, sealed files' too, from the first that sorts after `after`."""
        return [entry.id for entry in islice(index.entries(after), limit)]

    @router.get("/files", dependencies=_READ)
    def list_files(after: str = "", limit: Limit = MAX_BATCH) -> list[dict[str, Any]]:
        """The same, each with its version, size, SHA-256 and key. Only headers are read."""
        return [state._asdict() for state in islice(index.files(after), limit)]

    @router.post("/missing", dependencies=_WRITE, openapi_extra=_BY_ID_BODY)
    async def missing(request: Request) -> dict[str, Literal["absent", "different"]]:
        """Of the ids and versions in the body, those that the server lacks or has another file for."""
        return await to_thread.run_sync(index.missing, await _by_id(request, "versions"))

    @router.post("/check", dependencies=_WRITE, openapi_extra=_BY_ID_BODY)
    async def check(request: Request, read: bool = False) -> list[dict[str, Any]]:
        """The files that it has of the ids and SHA-256s in the body. With `read`, each is hashed again."""
        work = partial(index.check_files, await _by_id(request, "SHA-256s"), read=read)
        return [
            state._asdict() for state in await to_thread.run_sync(work, limiter=checkers if read else None)
        ]

    return router


def image_router(index: "Index") -> APIRouter:
    """Adding, fetching and deleting one file."""
    # A pool of their own, so that uploads cannot keep other requests waiting.
    router, writers = APIRouter(), CapacityLimiter(_WRITERS)

    @router.put(
        _IMAGE,
        dependencies=_WRITE,
        openapi_extra=RAW_BODY,
        status_code=201,
        responses={200: {"description": "It replaced another file"}},
    )
    async def put_image(
        request: Request,
        response: Response,
        image_id: ImageId,
        replaces: str | None = None,
        sha256: Annotated[str | None, Query(pattern=f"^({DIGEST})?$")] = None,
        trash: bool = False,
    ) -> dict[str, str]:
        """Stores the cipher file in the body. On success it is on disk, and searchable unless sealed.

        With `replaces` the answer is 409, unless the version held is that one, or the body's own.
        """
        arrival, gathered = (
            Arrival(index, image_id, replaces=replaces, sha256=sha256, trash=trash),
            bytearray(),
        )
        # A thread is taken only for bytes that have come, so no sender can keep one waiting.
        try:
            async for piece in stream_body(request):
                gathered += piece
                if len(gathered) >= _PIECE_BYTES:
                    await to_thread.run_sync(arrival.feed, bytes(gathered), limiter=writers)
                    gathered.clear()
            if await to_thread.run_sync(arrival.finish, bytes(gathered), limiter=writers):
                response.status_code = 200
        except BaseException:
            with CancelScope(shield=True):
                await to_thread.run_sync(arrival.close, limiter=writers)
            raise
        return {"id": image_id}

    @router.get(_IMAGE, dependencies=_READ, response_class=StreamingResponse)
    def get_image(image_id: ImageId) -> Response:
        """The whole cipher file, or 410 if it is no longer what arrived."""
        try:
            return _download(index.open_file(image_id))
        except EvitError as error:
            raise HTTPException(410 if isinstance(error, RottenError) else 404, str(error)) from None

    @router.delete(_IMAGE, dependencies=_WRITE, status_code=204)
    def delete_image(image_id: ImageId, version: str | None = None, trash: bool = False) -> None:
        """Removes the image, with its file if that was uploaded. With `version`, any other gets 409."""
        if not index.delete([image_id], version=version, trash=trash):
            raise HTTPException(404, "the index has no image with this id")

    return router


def trash_router(index: "Index") -> APIRouter:
    """The files that have given way. They are no longer a reader's to see."""
    router = APIRouter(prefix="/trash", dependencies=_WRITE)

    @router.get("")
    def list_trash(after: str = "", limit: Limit = MAX_BATCH) -> list[dict[str, Any]]:
        """In the order of their names, from the first that sorts after `after`."""
        return [item._asdict() for item in islice(index.trashed(after), limit)]

    @router.get("/{name}", response_class=StreamingResponse)
    def get_trashed(name: str) -> Response:
        """The file as it is. The listing has the SHA-256 that it should have."""
        try:
            return _download(index.open_trashed(name))
        except EvitError as error:
            raise HTTPException(404, str(error)) from None

    @router.delete("")
    def empty_trash() -> dict[str, int]:
        """Deletes them all for good."""
        return {"files": index.empty_trash()}

    return router


async def _by_id(request: Request, values: str) -> dict[str, str]:
    try:
        return _BY_ID.validate_json(await read_body(request, 2 * MAX_BATCH * MAX_ID_BYTES))
    except ValidationError:
        raise EvitError(f"the body must be a JSON object of up to {MAX_BATCH} ids and {values}") from None


def _download(file: BinaryIO) -> Response:
    def pieces() -> Iterator[bytes]:
        with file:
            while piece := file.read(_PIECE_BYTES):
                yield piece

    headers = {"Content-Length": str(os.fstat(file.fileno()).st_size), "X-Content-Type-Options": "nosniff"}
    return StreamingResponse(pieces(), headers=headers, media_type="image/jpeg")
