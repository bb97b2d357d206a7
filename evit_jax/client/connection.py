"""HTTP requests to a server, and the files that it stores. No answer is used before it is checked."""

import io
import json
import logging
import ssl
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar, get_type_hints
from urllib.parse import quote

import httpx

from evit_base.errors import EvitError, printable
from evit_jax.jpeg.folder import MAX_ID_BYTES, check_id
from evit_jax.jpeg.header import MAX_CIPHER_BYTES
from evit_jax.search.protocol import API_VERSION, MAX_BATCH, FileState, Trashed, is_loopback
from evit_jax.search.store import FileStore

logger = logging.getLogger(__name__)

_PASSING_TROUBLE = {408, 429, 500, 502, 503, 504}
_LONGEST_PAUSE = 8.0
_MAX_ERROR_BYTES = 1 << 16
_PAGE_BYTES = 2 * MAX_BATCH * (2 * MAX_ID_BYTES + 128)
_Row = TypeVar("_Row", FileState, Trashed)


class ServerError(EvitError):
    """The server refused a request, with `status`, or gave no usable answer, and then that is None."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Connection:
    """Talks to one server, from any number of threads.

    No redirect is followed, nothing is decompressed, and every answer has a size limit.

    Args:
        url: The server's address.
        token: Sent with every request.
        ca_file: A certificate to trust in place of the usual authorities.
        retries: How often to try again after a broken connection or a passing failure. The pauses
            double from a quarter of a second.
        on_retry: Told the cause before each pause.
    """

    def __init__(
        self,
        url: str,
        token: str | None = None,
        ca_file: Path | None = None,
        retries: int = 2,
        on_retry: Callable[[str], None] | None = None,
    ) -> None:
        address = _parse(url)
        if token and address.scheme == "http" and not is_loopback(address.host):
            logger.warning("warning: the token crosses the network in the clear: use https://")
        self.url = str(address.copy_with(userinfo=b"")).rstrip("/")
        self._retries, self._on_retry = retries, on_retry
        self._abandoned = threading.Event()
        self._client = httpx.Client(
            base_url=address,
            headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {token}"} if token else {}),
            verify=_trusting(ca_file, address),
            timeout=httpx.Timeout(120, connect=10),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    @contextmanager
    def threads(self, jobs: int) -> Iterator[Executor]:
        """A pool for requests. If the block fails or is interrupted, its threads stop retrying."""
        pool = ThreadPoolExecutor(jobs)
        try:
            yield pool
        except BaseException:
            self._abandoned.set()
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def request(
        self,
        method: str,
        path: str,
        *,
        content: bytes | BinaryIO | None = None,
        params: dict[str, Any] | None = None,
        limit: int = 1 << 20,
        into: BinaryIO | None = None,
    ) -> bytes:
        """The body of a successful answer of at most `limit` bytes. The request must be safe to repeat.

        With a file to write it `into`, none of the body is returned.
        """
        attempt, held = 0, io.BytesIO()
        while True:
            if content is not None and not isinstance(content, bytes):
                content.seek(0)
            try:
                self._attempt(method, path, content, params, limit, into or held)
                return held.getvalue()
            except httpx.RequestError as error:
                failure = self._unreachable(error)
            except ServerError as error:
                if error.status not in _PASSING_TROUBLE:
                    raise
                failure = error
            if attempt >= self._retries:
                raise failure
            if self._on_retry:
                self._on_retry(str(failure))
            if self._abandoned.wait(min(_LONGEST_PAUSE, 0.25 * 2 ** min(attempt, 10))):
                raise failure
            attempt += 1

    def json(self, method: str, path: str, **options: Any) -> Any:
        """`request`, parsed. The caller must still check its shape."""
        body = self.request(method, path, **options)
        try:
            return json.loads(body)
        except (ValueError, RecursionError):
            raise self.nonsense("it is not JSON") from None

    def info(self) -> dict[str, Any]:
        """What the server announces now."""
        info = self.json("GET", "/info")
        if not isinstance(info, dict) or type(info.get("api")) is not int:
            raise self.nonsense("it names no version")
        if info["api"] > API_VERSION:
            raise EvitError(f"{self.url} speaks a newer protocol than this client: upgrade evit-jax")
        numbers = *map(info.get, ("images", "quality", "max_body")), info.get("sealed_files", 0)
        if any(type(number) is not int for number in numbers):
            raise self.nonsense("it does not describe an index")
        if not 1 <= info["quality"] <= 100:
            raise self.nonsense("its quality is out of range")
        return info

    def fetch(self, image_id: str) -> bytes:
        """What the server gives as the image's cipher file. Only decrypting it shows whether it is one."""
        return self.request("GET", image_route(image_id), limit=MAX_CIPHER_BYTES)

    def nonsense(self, why: str) -> ServerError:
        """The error for an answer that no honest server gives."""
        return ServerError(f"cannot use the answer of {self.url} ({why}): check that it is an evit server")

    def _attempt(
        self, method: str, path: str, content: bytes | BinaryIO | None, params: Any, limit: int, out: BinaryIO
    ) -> None:
        refusal = io.BytesIO()
        with self._client.stream(method, path, content=content, params=params) as response:
            body, most = (out, limit) if response.is_success else (refusal, _MAX_ERROR_BYTES)
            body.truncate(body.seek(0))
            for piece in response.iter_raw():
                body.write(piece)
                if body.tell() > most:
                    break
        if not response.is_success:
            status = response.status_code
            raise ServerError(f"{self.url} answered {status}: {_cause(response, refusal.getvalue())}", status)
        if out.tell() > limit:
            raise self.nonsense(f"it is over {limit:,} bytes")

    def _unreachable(self, error: httpx.RequestError) -> ServerError:
        cause = printable(str(error))[:200] or type(error).__name__
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            raise ServerError(
                f"{self.url} is not trusted ({cause}): if its certificate is your own, give it as --ca-file"
            )
        return ServerError(
            f"no answer from {self.url} ({cause}): check the address, http or https, and that it is running"
        )


class RemoteStore:
    """The cipher files behind `evit serve`, and its trash. Safe from several threads.

    Attributes:
        id: Stands for this store whatever its address.
        unerased: How many files that were to be erased could only be moved to the trash.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection, self.url, self.info = connection, connection.url, connection.info()
        if not self.info.get("records_deletions"):
            raise EvitError(f"{self.url} runs an earlier release, which forgets deletions: upgrade it")
        self.id, self.unerased = str(self.info.get("store") or self.url), 0

    def files(self) -> Iterator[FileState]:
        """Every file and recorded deletion, in the order of their ids."""
        return self._listing("/files", FileState, deleted=True)

    def trashed(self) -> Iterator[Trashed]:
        return self._listing("/trash", Trashed)

    def check_files(self, digests: Mapping[str, str], *, read: bool, deleted: bool) -> list[FileState]:
        """`Index.check_files`, for at most `MAX_BATCH` ids. Ids that were not asked about are dropped."""
        body, params = json.dumps(digests, ensure_ascii=False).encode(), {"read": read, "deleted": deleted}
        answer = self.connection.json("POST", "/check", content=body, params=params, limit=_PAGE_BYTES)
        return [state for state in self._rows(answer, FileState) if state.id in digests]

    def put_file(self, image_id: str, path: Path, *, replaces: str, sha256: str, trash: bool) -> None:
        """Sends a file, unless the server's is no longer at the version `replaces`, which is "" for none."""
        if (size := path.stat().st_size) > (limit := self.info["max_body"]):
            raise EvitError(f"{size:,} bytes is over the server's limit of {limit:,}: raise its --max-body")
        params = {"replaces": replaces, "sha256": sha256, "trash": trash}
        with path.open("rb") as file:
            self.connection.request("PUT", image_route(image_id), content=file, params=params)
        if not trash:
            self._finish_erasing(image_id, replaces)

    def delete(self, image_id: str, version: str, deletion: str, *, trash: bool) -> None:
        """`Index.delete`, for one id."""
        try:
            params = {"version": version, "deletion": deletion, "trash": trash}
            self.connection.request("DELETE", image_route(image_id), params=params)
        except ServerError as error:
            # A request whose answer was lost has been sent again.
            if error.status != 404:
                raise
        if not trash:
            self._finish_erasing(image_id, version)

    def _finish_erasing(self, image_id: str, version: str) -> None:
        """A server with no token erases nothing. It names its folder, for a user who may write there."""
        if folder := self.info.get("folder"):
            with suppress(EvitError, OSError), FileStore(Path(str(folder))) as store:
                if store.store_id == self.id:
                    store.empty_trash((image_id, version))
                    return
            self.unerased += 1

    def download(self, item: FileState | Trashed, target: str) -> None:
        """Writes what the server gives as that file. Only decrypting it shows whether it is."""
        route = f"/trash/{quote(item.name)}" if isinstance(item, Trashed) else image_route(item.id)
        try:
            with open(target, "wb") as file:
                self.connection.request("GET", route, limit=MAX_CIPHER_BYTES, into=file)
        except OSError as error:
            error.filename = str(Path(target).parent)
            raise

    def empty_trash(self) -> int:
        match self.connection.json("DELETE", "/trash"):
            case {"files": int(count)}:
                return count
        raise self.connection.nonsense("it does not say how many files went")

    def _listing(self, route: str, kind: type[_Row], **params: Any) -> Iterator[_Row]:
        after = ""
        while page := self.connection.json("GET", route, params=params | {"after": after}, limit=_PAGE_BYTES):
            for row in self._rows(page, kind):
                if row[0] <= after:
                    raise self.connection.nonsense("its list is out of order")
                after = row[0]
                yield row

    def _rows(self, answer: Any, kind: type[_Row]) -> list[_Row]:
        types = get_type_hints(kind)
        with suppress(TypeError, KeyError, EvitError):
            rows = [kind(*(fields[name] for name in types)) for fields in answer]
            for row in rows:
                check_id(row[0]), check_id(row.id)
            if all(isinstance(*pair) for row in rows for pair in zip(row, types.values(), strict=True)):
                return rows
        raise self.connection.nonsense("it is not a list of files")


def image_route(image_id: str) -> str:
    return f"/images/{quote(check_id(image_id))}"


def check_transfer(jobs: int, retries: int, delete: bool, yes: bool) -> None:
    """Refuses wrong options of `push` and `pull`."""
    if yes and not delete:
        raise EvitError("--yes only confirms --delete: give both, or neither")
    if not 1 <= jobs <= 64 or retries < 0:
        raise EvitError("give --jobs from 1 to 64, and --retries of 0 or more")


def _parse(url: str) -> httpx.URL:
    try:
        address = httpx.URL(url)
        if address.scheme in ("http", "https") and address.host and 0 < (address.port or 80) < 65536:
            return address
    except httpx.InvalidURL:
        pass
    raise EvitError(f"{url} is not a server's address: give one like http://127.0.0.1:8000")


def _trusting(ca_file: Path | None, address: httpx.URL) -> ssl.SSLContext | bool:
    if not ca_file:
        # Plain HTTP needs none of the usual authorities, which are slow to load, so it trusts nobody.
        return address.scheme == "https" or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    ca_file.stat()
    try:
        return ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError:
        raise EvitError(f"{ca_file} holds no certificate: give --ca-file one in PEM form") from None


def _cause(response: httpx.Response, body: bytes) -> str:
    if 300 <= response.status_code < 400:
        return "a redirect, which is never followed; give the server's own address"
    try:
        return printable(json.loads(body)["detail"][:300])
    except (ValueError, RecursionError, LookupError, TypeError):
        return httpx.codes.get_reason_phrase(response.status_code) or "no cause given"
