"""Fetches a server's sealed index into a folder. It needs no key, so its first use checks the seals."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from evit_base.guard import check_writable
from evit_base.workers import read_ahead
from evit_jax.client.connection import Connection
from evit_jax.client.sealed.memory import Seen, expect, recall
from evit_jax.client.sealed.places import Server
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import LOST_AND_FOUND, PASSED_OVER
from evit_jax.search.parts import PARTS, Outline, PartStore, digest_of, is_sealed_index


class Download:
    """Making one checks that the server's index may replace the folder's, before any file is fetched.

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
        try:
            self._manifest, self._outline = manifest, Outline.read(manifest)
        except EvitError as error:
            raise EvitError(f"{connection.url}: {error}") from None
        self._present, ours = self._store.manifest(), None
        with suppress(EvitError):
            ours = Seen.of(self._present or b"")
        seen = None if new_index else recall(connection.url, self._outline.key)
        for known, what in ((ours, f"the one in {index}"), (seen, "the one that this machine saw there")):
            if known and not new_index and (objection := known.objection(manifest)):
                raise EvitError(
                    f"the sealed index at {connection.url} {objection} {what}: push the latest, "
                    "or pass --new-index to take this one"
                )
        expect(connection.url)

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
