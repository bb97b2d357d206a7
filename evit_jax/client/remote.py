"""An index behind `evit serve`. Every answer is checked before it is used."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any
from urllib.parse import quote

from evit_jax.client.connection import Connection
from evit_jax.errors import EvitError
from evit_jax.jpeg.header import MAX_CIPHER_BYTES
from evit_jax.jpeg.ids import MAX_ID_BYTES, check_id
from evit_jax.search.protocol import API_VERSION, MAX_BATCH, MAX_K, Hit
from input_pipeline.records import Tags

BYTES_AN_ID = 2 * MAX_ID_BYTES + 128


def image_route(image_id: str) -> str:
    return f"/images/{quote(check_id(image_id))}"


class RemoteIndex:
    """Searches and fetches as a local index does.

    Args:
        connection: To the server.
        allow_paper: Lets the server ask for queries under the `paper` scheme, which shows it their outlines.
    """

    def __init__(self, connection: Connection, *, allow_paper: bool = False) -> None:
        self._connection, self._allow_paper = connection, allow_paper

    @cached_property
    def info(self) -> dict[str, Any]:
        info = self._connection.json("GET", "/info")
        if not isinstance(info, dict) or type(info.get("api")) is not int:
            raise self._connection.nonsense("it names no version")
        if info["api"] > API_VERSION:
            raise EvitError(
                f"{self._connection.url} speaks a newer protocol than this client: upgrade evit-jax"
            )
        if any(type(info.get(name)) is not int for name in ("images", "quality", "max_body")):
            raise self._connection.nonsense("it does not describe an index")
        if not 1 <= info["quality"] <= 100:
            raise self._connection.nonsense("its quality is out of range")
        return info

    @property
    def query_tags(self) -> Tags:
        """A model that ignores block order ranks a shuffled query alike, so that is what it gets."""
        if not self.info.get("uses_positions"):
            return Tags("shuffled", self.info["quality"])
        if not self._allow_paper:
            raise EvitError(
                "this server's model needs the paper scheme, which shows the server your query's outlines: "
                "add --allow-paper to accept that"
            )
        return Tags("paper", self.info["quality"])

    def search(self, cipher: bytes, k: int = 10, *, rerank: bool = False) -> list[Hit]:
        """Without `rerank`, the server's own default holds. A server with nothing to rank gets no query."""
        if not self.info["images"]:
            del self.info
            if self.info.get("sealed_files") and not self.info["images"]:
                raise EvitError(
                    f"{self._connection.url} holds only sealed files, so no keyless query was sent: give the "
                    "owner's key as --key, once evit push --index has sent their index"
                )
            if not self.info["images"]:
                return []
        if rerank and "rerank" not in self.info:
            raise EvitError(f"{self._connection.url} cannot re-rank: upgrade it, or leave --rerank out")
        if k > MAX_K and self.info["images"] > MAX_K:
            raise EvitError(f"a server returns at most {MAX_K} results: give a smaller -k")
        k = min(k, MAX_K)
        params = {"k": k} | ({"rerank": True} if rerank else {})
        answer = self._connection.json(
            "POST", "/search", content=cipher, params=params, limit=k * BYTES_AN_ID
        )
        if not isinstance(answer, list) or len(answer) > k:
            raise self._connection.nonsense(f"it is not a list of at most {k} results")
        hits = [self._hit(result) for result in answer]
        if len({hit.id for hit in hits}) < len(hits):
            raise self._connection.nonsense("it repeats an id")
        return sorted(hits, key=lambda hit: -hit.score)

    def _hit(self, result: object) -> Hit:
        match result:
            case {"id": str(image_id), "score": int(score) | float(score)} if abs(score) <= 1:
                try:
                    return Hit(check_id(image_id), float(score))
                except EvitError:
                    raise self._connection.nonsense("it has an id that no index allows") from None
        raise self._connection.nonsense("a result is not an id with a score from -1 to 1")

    def fetch(self, image_id: str) -> bytes:
        """What the server gives as the image's cipher file. Only decrypting it shows whether it is one."""
        return self._connection.request("GET", image_route(image_id), limit=MAX_CIPHER_BYTES)

    def missing(self, versions: Mapping[str, str]) -> dict[str, str]:
        """`Index.missing`, for at most `MAX_BATCH` ids. Ids that were not asked about are dropped."""
        body = json.dumps(versions, ensure_ascii=False).encode()
        answer = self._connection.json("POST", "/missing", content=body, limit=MAX_BATCH * BYTES_AN_ID)
        if not isinstance(answer, dict) or any(
            state not in ("absent", "different") for state in answer.values()
        ):
            raise self._connection.nonsense("it does not say which ids are missing")
        return {image_id: answer[image_id] for image_id in versions if image_id in answer}
