"""`evit serve`: the HTTP routes of an index. docs/server.md describes them."""

import asyncio
import logging
import os
import resource
import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, TypeVar
from urllib.parse import unquote_to_bytes

import fastapi
from anyio import CancelScope, CapacityLimiter, to_thread
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from starlette.convertors import PathConvertor, register_url_convertor

from evit_base.errors import EvitError, printable
from evit_base.workers import usable_cores
from evit_jax.jpeg.folder import MAX_ID_BYTES, check_id
from evit_jax.jpeg.header import HEADER_BYTES, MAX_CIPHER_BYTES, read_header
from evit_jax.search import model_change, web
from evit_jax.search.index import Index, Upload
from evit_jax.search.protocol import (
    API_VERSION,
    DELETED,
    DIGEST,
    MAX_BATCH,
    MAX_K,
    MAX_MANIFEST_BYTES,
    MAX_PART_BYTES,
    Tokens,
    digest_of,
    is_loopback,
)
from evit_jax.search.store import SERVED, CorruptFileError, PartStore, is_sealed_index
from evit_jax.search.web import RAW_BODY, read_body, stream_body

logger = logging.getLogger(__name__)

_SHUTDOWN_SECONDS, _TIDY_SECONDS, _UPLOAD_SECONDS = 10, 10, 24 * 3600
_SAFE_TOKEN_LENGTH = 16
_OPEN_FILES = 8192
_LINKED_AT_ONCE = 1024
_WRITERS, _CHECKERS = 64, 4
_PIECE_BYTES = 1 << 18

_Body = TypeVar("_Body")
_BY_ID: TypeAdapter[dict[str, str]] = TypeAdapter(Annotated[dict[str, str], Field(max_length=MAX_BATCH)])
_DIGESTS: TypeAdapter[list[str]] = TypeAdapter(
    Annotated[list[Annotated[str, Field(pattern=f"^{DIGEST}$")]], Field(max_length=MAX_BATCH)]
)
_READ, _WRITE = [Depends(web.can_read)], [Depends(web.can_write)]
_IMAGE = "/images/{image_id:anything}"
Digest = Annotated[str, fastapi.Path(pattern=f"^{DIGEST}$")]
Limit = Annotated[int, Query(ge=1, le=MAX_BATCH)]
MayErase = Annotated[bool, Depends(web.can_erase)]


def serve(
    index: Path,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    model: str | Path | None = None,
    tokens: Tokens | None = None,
    certificate: Path | None = None,
    certificate_key: Path | None = None,
    max_body: int = MAX_CIPHER_BYTES,
    extend: Callable[[FastAPI], None] | None = None,
    rerank: bool = False,
    log_requests: bool = True,
    change_model: bool = False,
) -> None:
    """Serves the index in the folder `index` until interrupted, making it with `model` if there is none.

    Port 0 takes any free one. `extend` may add routes to the application before it starts.
    With `change_model`, an index that has another model is first moved to `model`.
    """
    if not tokens and not is_loopback(host):
        raise EvitError(
            f"anyone who can reach {host or 'this machine'} could read and delete every image: "
            "give --token-file or set EVIT_TOKEN, or leave --host out to listen on loopback"
        )
    if not 0 < max_body <= MAX_CIPHER_BYTES:
        raise EvitError(f"give a --max-body between 1 and {MAX_CIPHER_BYTES} bytes, the largest cipher file")
    if change_model and model is None:
        raise EvitError("--change-model needs the model to change to: give --model")
    if is_sealed_index(index):
        raise EvitError(f"{index} is a sealed index: serve a new folder, and send it with evit push --index")
    _check_certificate(certificate, certificate_key)
    if any(len(token) < _SAFE_TOKEN_LENGTH for token in tokens or ()):
        logger.warning("warning: a token is short enough to guess: make one with `openssl rand -hex 32`")
    if not certificate and not is_loopback(host):
        logger.warning("warning: without --tls-cert and --tls-key, tokens cross the network in the clear")

    with web.bind(host, port, "--host or --port") as listener:
        if change_model and Index.exists(index):
            model_change.change_model(index, model)
        _allow_more_files()
        with Index.open(index, model, create=True) as opened:
            app = create_app(opened, tokens, max_body, rerank=rerank)
            if extend:
                extend(app)
            address = f"{'https' if certificate else 'http'}://{f'[{host}]' if ':' in host else host}"
            web.run(
                web.RequestLog(app, tokens or ()) if log_requests else app,
                listener,
                lambda taken: logger.info("serving %d images at %s:%d", len(opened), address, taken),
                ssl_certfile=certificate,
                ssl_keyfile=certificate_key,
                timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
            )


def _allow_more_files() -> None:
    """An upload keeps two files open, so the usual limit of 1,024 would let a few hundred block the rest."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _check_certificate(certificate: Path | None, key: Path | None) -> None:
    if not certificate:
        if key:
            raise EvitError("--tls-key is the key of a certificate: give --tls-cert too")
        return
    for path in filter(None, (certificate, key)):
        path.stat()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError as error:
        raise EvitError(
            f"TLS cannot use {certificate}: give a PEM certificate as --tls-cert, and its own PEM key, "
            "with no passphrase, as --tls-key"
        ) from error


def create_app(
    index: Index, tokens: Tokens | None = None, max_body: int = MAX_CIPHER_BYTES, *, rerank: bool = False
) -> FastAPI:
    """The routes of `index`, with its model compiled. With no `tokens`, anyone may read and write.

    With `rerank`, searches are re-ranked unless they say otherwise, and links are found in the background.
    """
    index.open_disk()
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

    app = web.base_app(tokens, max_body, lifespan=tidying)
    for router in (
        _search_router(index, rerank),
        _listing_router(index),
        _image_router(index),
        _trash_router(index),
        _sealed_router(PartStore(index.path / SERVED)),
    ):
        app.include_router(router, responses={"4XX": {"model": Problem}})
    return app


async def _keep_tidy(index: Index, rerank: bool) -> None:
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


class Problem(BaseModel):
    detail: str


class Result(BaseModel):
    id: str
    score: float


class _Anything(PathConvertor):
    """Matches newlines too, so that such an id is refused with the cause."""

    regex = r"[\s\S]*"


register_url_convertor("anything", _Anything())


async def _image_id(request: Request, image_id: Annotated[str, fastapi.Path()]) -> str:
    # The router turns bytes that are not UTF-8 into U+FFFD, which would make one id of several,
    # so the id is read again from the path as it was sent.
    path = unquote_to_bytes(request.scope["raw_path"]).decode(errors="surrogateescape")
    return check_id(path.partition("/images/")[2])


ImageId = Annotated[str, Depends(_image_id)]


def _search_router(index: Index, rerank: bool) -> APIRouter:
    """`rerank` is a search's default."""
    router, searches = APIRouter(), CapacityLimiter(usable_cores())

    @router.post("/search", dependencies=_READ, openapi_extra=RAW_BODY, response_model=list[Result])
    async def search(
        request: Request, k: Annotated[int, Query(ge=1, le=MAX_K)] = 10, rerank: bool = rerank
    ) -> Response:
        """The `k` images most like the cipher JPEG in the body, best first."""
        jpeg = await _jpeg_part(stream_body(request))
        hits = await to_thread.run_sync(partial(index.search, jpeg, k, rerank=rerank), limiter=searches)
        return JSONResponse([hit._asdict() for hit in hits])

    @router.get("/info", dependencies=_READ)
    def info(request: Request, may_erase: MayErase) -> dict[str, Any]:
        """How to encrypt a query for this index, its size, and the server's limits."""
        index.follow()
        return {
            "api": API_VERSION,
            "store": index.store_id,
            "records_deletions": True,
            # A client that can write there may erase what a server with no token only moves to its trash.
            "folder": None if may_erase else printable(str(index.path.resolve())),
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


def _listing_router(index: Index) -> APIRouter:
    """What `index` holds, and whether that is sound."""
    router, checkers = APIRouter(), CapacityLimiter(_CHECKERS)

    @router.get("/images", dependencies=_READ)
    def list_images(after: str = "", limit: Limit = MAX_BATCH) -> list[str]:
        """Ids in order, sealed files' too, from the first that sorts after `after`."""
        return [entry.id for entry in islice(index.entries(after), limit)]

    @router.get("/files", dependencies=_READ)
    def list_files(
        after: str = "",
        limit: Limit = MAX_BATCH,
        key: str | None = None,
        keyless: bool = False,
        deleted: bool = False,
    ) -> list[dict[str, Any]]:
        """The same, each with its state. Only headers are read. `deleted` adds the recorded deletions.

        `key` leaves out the files known to be under another, and `keyless` those that cannot be searched.
        """
        states = index.files(after, key=key, keyless=keyless, deleted=deleted)
        return [state._asdict() for state in islice(states, limit)]

    @router.post("/missing", dependencies=_WRITE, openapi_extra=_json_body(_BY_ID))
    async def missing(request: Request) -> dict[str, Literal["absent", "different"]]:
        """Of the ids and versions in the body, those that the server lacks or has another file for."""
        versions = await _read_json(request, _BY_ID, f"object of up to {MAX_BATCH} ids and versions")
        return await to_thread.run_sync(index.missing, versions)

    @router.post("/check", dependencies=_WRITE, openapi_extra=_json_body(_BY_ID))
    async def check(request: Request, read: bool = False, deleted: bool = False) -> list[dict[str, Any]]:
        """The files that it has of the ids and SHA-256s in the body. With `read`, each is hashed again."""
        digests = await _read_json(request, _BY_ID, f"object of up to {MAX_BATCH} ids and SHA-256s")
        work = partial(index.check_files, digests, read=read, deleted=deleted)
        states = await to_thread.run_sync(work, limiter=checkers if read else None)
        return [state._asdict() for state in states]

    return router


def _image_router(index: Index) -> APIRouter:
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
        may_erase: MayErase,
        replaces: str | None = None,
        sha256: Annotated[str | None, Query(pattern=f"^({DIGEST})?$")] = None,
        trash: bool = False,
    ) -> dict[str, str]:
        """Stores the cipher file in the body. On success it is on disk, and searchable unless sealed.

        With `replaces` the answer is 409, unless the version held is that one, or the body's own.
        """
        upload = Upload(index, image_id, replaces=replaces, sha256=sha256, trash=trash or not may_erase)
        gathered = bytearray()
        # A thread is taken only for bytes that have come, so no sender can keep one waiting.
        try:
            async for piece in stream_body(request):
                gathered += piece
                if len(gathered) >= _PIECE_BYTES:
                    await to_thread.run_sync(upload.feed, bytes(gathered), limiter=writers)
                    gathered.clear()
            if await to_thread.run_sync(upload.finish, bytes(gathered), limiter=writers):
                response.status_code = 200
        except BaseException:
            with CancelScope(shield=True):
                await to_thread.run_sync(upload.close, limiter=writers)
            raise
        return {"id": image_id}

    @router.get(_IMAGE, dependencies=_READ, response_class=StreamingResponse)
    def get_image(image_id: ImageId) -> Response:
        """The whole cipher file, or 410 if it is no longer what arrived."""
        try:
            return _download(index.open_file(image_id))
        except EvitError as error:
            raise HTTPException(410 if isinstance(error, CorruptFileError) else 404, str(error)) from None

    @router.delete(_IMAGE, dependencies=_WRITE, status_code=204)
    def delete_image(
        image_id: ImageId,
        may_erase: MayErase,
        version: str | None = None,
        trash: bool = False,
        deletion: Annotated[str, Query(pattern=f"^({DELETED}[0-9a-f-]{{1,80}})?$")] = "",
    ) -> None:
        """Removes the image, and records that, as `deletion` if given. With `version`, any other gets 409."""
        if not index.delete([image_id], version=version, trash=trash or not may_erase, deletion=deletion):
            raise HTTPException(404, "the index has no image with this id")

    return router


def _trash_router(index: Index) -> APIRouter:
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
    def empty_trash(may_erase: MayErase) -> dict[str, int]:
        """Deletes them all for good."""
        if not may_erase:
            cure = f"run evit trash {index.path.resolve()} --empty --yes on its machine"
            raise HTTPException(403, f"a server with no token erases nothing: {printable(cure)}")
        return {"files": index.empty_trash()}

    return router


def _sealed_router(store: PartStore) -> APIRouter:
    """Storing and fetching the manifest and the parts of one sealed index."""
    router = APIRouter(prefix="/sealed")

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

    @router.post("/missing", dependencies=_WRITE, openapi_extra=_json_body(_DIGESTS))
    async def missing_parts(request: Request) -> list[str]:
        """Of the SHA-256s in the body, those whose parts are absent or damaged."""
        digests = await _read_json(request, _DIGESTS, f"list of up to {MAX_BATCH} SHA-256s in hex")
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


def _json_body(shape: TypeAdapter[Any]) -> dict[str, Any]:
    return {
        "requestBody": {"required": True, "content": {"application/json": {"schema": shape.json_schema()}}}
    }


async def _read_json(request: Request, shape: TypeAdapter[_Body], what: str) -> _Body:
    """FastAPI's own parsing would read a body of any size."""
    try:
        return shape.validate_json(await read_body(request, 2 * MAX_BATCH * MAX_ID_BYTES))
    except ValidationError:
        raise EvitError(f"the body must be a JSON {what}") from None


def _download(file: BinaryIO) -> Response:
    def pieces() -> Iterator[bytes]:
        with file:
            while piece := file.read(_PIECE_BYTES):
                yield piece

    headers = {"Content-Length": str(os.fstat(file.fileno()).st_size), "X-Content-Type-Options": "nosniff"}
    return StreamingResponse(pieces(), headers=headers, media_type="image/jpeg")


def _opaque(data: bytes | None, what: str) -> Response:
    if data is None:
        raise HTTPException(404, f"this server holds no {what}: send it with evit push --index")
    headers = {"X-Content-Type-Options": "nosniff"}
    return Response(data, headers=headers, media_type="application/octet-stream")
