"""HTTP requests to a server whose answers are not trusted."""

import io
import json
import logging
import ssl
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, Self
from urllib.parse import quote

import httpx

from evit_base.text import printable
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import check_id
from evit_jax.jpeg.header import MAX_CIPHER_BYTES
from evit_jax.search.protocol import API_VERSION, is_loopback

logger = logging.getLogger(__name__)

_PASSING_TROUBLE = {408, 429, 500, 502, 503, 504}
_LONGEST_PAUSE = 8.0
_MAX_ERROR_BYTES = 1 << 16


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
            verify=_trusting(ca_file) if ca_file else True,
            timeout=httpx.Timeout(120, connect=10),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def abandon(self) -> None:
        """Makes every thread stop retrying."""
        self._abandoned.set()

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
        if any(type(info.get(name)) is not int for name in ("images", "quality", "max_body")):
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


def image_route(image_id: str) -> str:
    return f"/images/{quote(check_id(image_id))}"


def check_transfer(jobs: int, retries: int) -> None:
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


def _trusting(ca_file: Path) -> ssl.SSLContext:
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
