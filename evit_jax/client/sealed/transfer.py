"""Sends a sealed index to a server, fetches it back, and checks a restore against it."""

import json
import logging
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from evit_base.guard import check_writable
from evit_base.text import printable, printable_name
from evit_base.workers import read_ahead
from evit_jax.cipher.keys import Key, OwnerKey
from evit_jax.client.connection import Connection, ServerError
from evit_jax.client.sealed.index import read_sealed
from evit_jax.client.sealed.places import Folder, Seen, Server
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import LOST_AND_FOUND, PASSED_OVER
from evit_jax.search.parts import PARTS, Outline, PartStore, digest_of, files_digest, is_sealed_index
from evit_jax.search.protocol import MAX_BATCH, FileState

logger = logging.getLogger(__name__)

_IF_STALE = "if you changed it, run evit index and evit push --index"


def _outline(place: Folder | Server, manifest: bytes, *, check: bool = False) -> Outline:
    """With `check`, it must follow the last one that this machine saw there."""
    try:
        if check:
            place.notes.check(manifest)
        return Outline.read(manifest)
    except EvitError as error:
        raise EvitError(f"{printable_name(place.name)}: {error}") from None


class Upload:
    """Making one checks that the index may replace the server's, so that this is known before any file goes.

    Args:
        keys: The fingerprints of the files that go with it.
        new_index: Replaces the server's even if this one did not grow from it.
    """

    def __init__(
        self, index: str | Path, connection: Connection, keys: Iterable[bytes], *, new_index: bool = False
    ) -> None:
        self._folder, self._server, self._connection = Folder(index), Server(connection), connection
        if (manifest := self._folder.manifest()) is None:
            raise EvitError(f"{index} is not a sealed index: give --index what evit index --key wrote")
        self._manifest, self._outline = manifest, _outline(self._folder, manifest)
        if bytes.fromhex(self._outline.key) not in keys:
            raise EvitError(
                f"no cipher file here is under the key of {index}: give the folder that it indexes"
            )
        present = self._server.manifest()
        self._replaces = "" if present is None else digest_of(present)
        if not new_index:
            self._check(index, present)
        # A server gains nothing by failing the upload.
        self._server.notes.note_index()

    def _check(self, index: str | Path, present: bytes | None) -> None:
        url, cure = self._connection.url, "push the latest index, or pass --new-index to put this one there"
        try:
            theirs = None if present is None else Seen.of(present)
        except EvitError as error:
            raise EvitError(f"{url}: {error}; --new-index replaces it") from None
        there, here = (list(place.notes.recall(self._outline.key)) for place in (self._server, self._folder))
        if (
            theirs
            and (ours := Seen.of(self._manifest)) in there
            and theirs != ours
            and theirs[:2] == ours[:2]
        ):
            raise EvitError(f"the manifest at {url} was damaged or changed: pass --new-index to replace it")
        known = [(theirs, f"at {url}")] if theirs else []
        known += [(seen, f"that this machine saw at {url}") for seen in there]
        known += [(seen, "that this machine saw in that folder") for seen in here]
        for seen, which in known:
            if objection := seen.objection(self._manifest):
                raise EvitError(f"{index} {objection} the one {which}: {cure}")
        if any(theirs is None or theirs.counter < seen.counter for seen in there):
            logger.warning("warning: %s had lost or rolled back its sealed index", url)

    def compare(self, versions: Mapping[str, str]) -> None:
        """Warns unless the index was made from exactly these files."""
        if files_digest(versions) != self._outline.files:
            logger.warning(
                "warning: the index was not made from just these files, so some may not be found or saved: "
                "run evit index, and push again"
            )

    def _lacking(self) -> list[str]:
        parts, lacking = self._outline.parts, []
        for start in range(0, len(parts), MAX_BATCH):
            asked = parts[start : start + MAX_BATCH]
            answer = self._connection.json("POST", "/sealed/missing", content=json.dumps(asked).encode())
            if not isinstance(answer, list):
                raise self._connection.nonsense("it does not say which parts are missing")
            named = set(map(str, answer))
            lacking += [digest for digest in asked if digest in named]
        return lacking

    def _send(self, digest: str) -> None:
        self._connection.request("PUT", f"/sealed/parts/{digest}", content=self._folder.part(digest))

    def run(self, pool: Executor) -> int:
        """Sends the parts that the server lacks, and then the manifest. Returns how many parts it sent."""
        lacking = self._lacking()
        list(tqdm(pool.map(self._send, lacking), total=len(lacking), unit="part", disable=None, leave=False))
        if digest_of(self._manifest) != self._replaces:
            params = {"replaces": self._replaces}
            self._connection.request("PUT", "/sealed/manifest", content=self._manifest, params=params)
        self._server.notes.remember(self._manifest)
        return len(lacking)


class Download:
    """Making one checks that the server's index may replace the folder's, before any file is fetched.

    It takes no key, so the seals are checked when the index is first used.

    Args:
        new_index: Takes the server's even if it did not grow from the last one seen.
    """

    def __init__(self, index: str | Path, connection: Connection, *, new_index: bool = False) -> None:
        self._server, self._store = Server(connection), PartStore(Path(index))
        check_writable(index)
        names = {path.name for path in Path(index).glob("*") if not path.name.startswith(PASSED_OVER)}
        if names - {PARTS, LOST_AND_FOUND} and not is_sealed_index(index):
            raise EvitError(
                f"{index} is not a sealed index and holds other files: give a new or empty folder"
            )
        if (manifest := self._server.manifest()) is None:
            raise EvitError(
                f"{connection.url} holds no sealed index: leave --index out, and make one with evit index"
            )
        self._manifest, self._outline = manifest, _outline(self._server, manifest, check=not new_index)
        self._present, objection = self._store.manifest(), None
        with suppress(EvitError):
            objection = Seen.of(self._present or b"").objection(manifest)
        if objection and not new_index:
            raise EvitError(
                f"the sealed index at {connection.url} {objection} the one in {index}: push the latest, "
                "or pass --new-index to take this one"
            )

    def _fetch(self, digest: str) -> str:
        return self._store.put(self._server.download(digest))

    def run(self, jobs: int) -> int:
        """Fetches the parts that the folder lacks, and then puts the manifest in place. It counts them."""
        lacking = self._store.missing(self._outline.parts)
        parts = read_ahead(self._fetch, lacking, jobs, ThreadPoolExecutor(jobs))
        list(tqdm(parts, total=len(lacking), unit="part", disable=None, leave=False))
        self._store.folder.mkdir(parents=True, exist_ok=True)
        self._store.commit(self._manifest, None if self._present is None else digest_of(self._present))
        return len(lacking)


def check_restore(
    connection: Connection, files: Iterable[FileState], key: Key | None = None, new_index: bool = False
) -> list[str]:
    """A line for each way in which a server's files are not those of its sealed index, if it has had one.

    Without the owner's key it can only tell that they differ. With it, a file that is not yet indexed is no
    fault, and each that is lost or has another version is named.
    """
    server = Server(connection)
    try:
        if (manifest := server.manifest()) is None:
            gone = f"{server.name} no longer shows its sealed index, so the restore cannot be checked"
            cure = "put it back with evit push --index, or pass --new-index to do without"
            return [f"{gone}: {cure}"] if server.notes.had_index and not new_index else []
        outline = _outline(server, manifest, check=not new_index)
        held = {file.id: file.version for file in files if file.key == outline.key}
        if not isinstance(key, OwnerKey):
            differ = f"the files at {server.name} are not those of its sealed index, so some may be lost"
            return [] if files_digest(held) == outline.files else [f"{differ}: pull with --key to name them"]
        index = read_sealed(server, key, None, new_index)
        indexed = index.manifest.versions()
        if unindexed := len(held.keys() - indexed.keys()):
            logger.info("files that the sealed index does not list, and so cannot vouch for: %d", unindexed)
        wrong = [image for image, version in indexed.items() if held.get(image) != version]
        paths = dict(zip(index.ids, index.paths, strict=True)) if wrong else {}
    except ServerError:
        raise
    except EvitError as error:
        return [printable(str(error))]
    return [
        f"{printable_name(paths.get(image, image))}: the sealed index lists it as {printable(image)}, and "
        f"the server has {'another version of' if image in held else 'lost'} it: push a sound copy, or "
        + _IF_STALE
        for image in wrong
    ]
