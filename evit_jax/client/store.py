"""The cipher files behind `evit serve`, and its trash. Every answer is checked before it is used."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_type_hints
from urllib.parse import quote

from evit_base.errors import NO_ROOM
from evit_jax.client.connection import Connection, ServerError, image_route
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import MAX_ID_BYTES, check_id
from evit_jax.jpeg.header import MAX_CIPHER_BYTES
from evit_jax.search.protocol import MAX_BATCH, FileState, Trashed

_Row = TypeVar("_Row", FileState, Trashed)
BYTES_AN_ID = 2 * MAX_ID_BYTES + 128
_PAGE_BYTES = 2 * MAX_BATCH * BYTES_AN_ID
# With any other status the fault is not the file's, and the next one would fare no better.
_FAULT_OF_THE_FILE = {400, 404, 409, 410, 413, 414, 415, 422}


def concerns_one_file(error: Exception) -> bool:
    """Whether a batch should name the file and go on."""
    if isinstance(error, ServerError):
        return error.status in _FAULT_OF_THE_FILE
    return isinstance(error, EvitError) or (isinstance(error, OSError) and error.errno not in NO_ROOM)


class RemoteStore:
    """Safe from several threads.

    Attributes:
        name: Stands for this store whatever its address, if the server is new enough to have a name.
        keeps_trash: Whether it is, and so also records digests and replaces only what it is told to.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection, self.url, self.info = connection, connection.url, connection.info()
        self.keeps_trash = "store" in self.info
        self.name = str(self.info.get("store") or self.url)

    def require(self, job: str) -> None:
        if not self.keeps_trash:
            raise EvitError(f"{self.url} is too old a server for {job}: upgrade evit-jax there")

    def files(self) -> Iterator[FileState]:
        """All, in id order."""
        return self._listing("/files", FileState)

    def trashed(self) -> Iterator[Trashed]:
        return self._listing("/trash", Trashed)

    def check(self, digests: Mapping[str, str], *, read: bool = False) -> dict[str, FileState]:
        """`Index.check_files`, for at most `MAX_BATCH` ids. Ids that were not asked about are dropped."""
        body = json.dumps(digests, ensure_ascii=False).encode()
        answer = self.connection.json(
            "POST", "/check", content=body, params={"read": read}, limit=_PAGE_BYTES
        )
        return {state.id: state for state in self._rows(answer, FileState) if state.id in digests}

    def missing(self, versions: Mapping[str, str]) -> dict[str, str]:
        """`Index.missing`, for at most `MAX_BATCH` ids. Ids that were not asked about are dropped."""
        body = json.dumps(versions, ensure_ascii=False).encode()
        answer = self.connection.json("POST", "/missing", content=body, limit=MAX_BATCH * BYTES_AN_ID)
        if not isinstance(answer, dict) or any(
            state not in ("absent", "different") for state in answer.values()
        ):
            raise self.connection.nonsense("it does not say which ids are missing")
        return {image_id: answer[image_id] for image_id in versions if image_id in answer}

    def infer(self, ours: Mapping[str, str], earlier: Mapping[str, str]) -> dict[str, FileState]:
        """What `check` would say, of an old server, which only tells whether it has a given version."""
        missing = self.missing(ours)
        held = {image: ours[image] for image in ours.keys() - missing.keys()}
        others = {image: earlier.get(image, "") for image, state in missing.items() if state == "different"}
        missing = self.missing(others) if others else {}
        held |= {image: "" if image in missing else version for image, version in others.items()}
        return {image: FileState(image, version, None, None, None, None) for image, version in held.items()}

    def put(self, image_id: str, path: Path, sha256: str, replaces: str, *, trash: bool) -> None:
        """Sends a file, unless the server's is no longer at the version `replaces`, which is "" for none."""
        if (size := path.stat().st_size) > (limit := self.info["max_body"]):
            raise EvitError(f"{size:,} bytes is over the server's limit of {limit:,}: raise its --max-body")
        params = {"replaces": replaces, "sha256": sha256, "trash": trash}
        with path.open("rb") as file:
            self.connection.request("PUT", image_route(image_id), content=file, params=params)

    def delete(self, image_id: str, version: str, *, trash: bool) -> None:
        try:
            params = {"version": version, "trash": trash}
            self.connection.request("DELETE", image_route(image_id), params=params)
        except ServerError as error:
            # A request whose answer was lost has been sent again.
            if error.status != 404:
                raise

    def download(self, item: FileState | Trashed, target: str | Path) -> None:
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

    def _listing(self, route: str, kind: type[_Row]) -> Iterator[_Row]:
        after = ""
        while page := self.connection.json("GET", route, params={"after": after}, limit=_PAGE_BYTES):
            for row in self._rows(page, kind):
                if row[0] <= after:
                    raise self.connection.nonsense("its list is out of order")
                after = row[0]
                yield row

    def _rows(self, answer: Any, kind: type[_Row]) -> list[_Row]:
        types = get_type_hints(kind)
        try:
            rows = [kind(*(fields[name] for name in types)) for fields in answer]
            for row in rows:
                check_id(row[0]), check_id(row.id)
            if all(isinstance(*pair) for row in rows for pair in zip(row, types.values(), strict=True)):
                return rows
        except (TypeError, KeyError, EvitError):
            pass
        raise self.connection.nonsense("it is not a list of files")
