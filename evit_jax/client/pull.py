"""Fetches a server's files into a cipher folder."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tqdm import tqdm

from evit_base.atomic import publish, stage, writing_into
from evit_base.text import printable
from evit_base.trash import TRASH, Trash
from evit_base.workers import read_ahead
from evit_jax.client.connection import Connection, ServerError, check_transfer
from evit_jax.client.history import History
from evit_jax.client.reconcile import Copy, Step, pull_step, sha256_of
from evit_jax.client.sealed.transfer import Download
from evit_jax.client.store import RemoteStore, concerns_one_file
from evit_jax.client.successors import successors
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import LABELS, PASSED_OVER, VIEWS, server_folder
from evit_jax.search.bad_files import BadFiles
from evit_jax.search.parts import is_sealed_index
from evit_jax.search.protocol import ConflictError, FileState, peek, version_of

logger = logging.getLogger(__name__)

_REMARKS = {
    Step.RETURN: "had gone from this folder, and is here again",
    Step.REPAIR: f"our copy had changed, so the server's has replaced it, and ours is in {TRASH}",
    Step.UPDATE: f"the server's has replaced ours, which is in {TRASH}",
    Step.DISPLACE: f"the server's has replaced ours, which is in {TRASH}",
}


@dataclass
class PullReport:
    """How many files were fetched, were already here, or could not be had.

    Attributes:
        replaced: Those of `fetched` that took the place of another file, which is in the folder's trash.
        repaired: Those of `fetched` that took the place of a damaged copy.
        ahead: Those of `present` that have changed here, and are still to be pushed.
        search_only: How many of the server's files hold no original.
        parts: What was fetched of a sealed index.
        has_index: Whether the server holds a sealed index.
    """

    fetched: int = 0
    replaced: int = 0
    repaired: int = 0
    present: int = 0
    ahead: int = 0
    failed: int = 0
    search_only: int = 0
    parts: int = 0
    has_index: bool = False

    def count(self, step: Step) -> None:
        self.present += step in (Step.KEEP, Step.AHEAD)
        self.fetched += step not in (Step.KEEP, Step.AHEAD)
        self.replaced += step in (Step.UPDATE, Step.DISPLACE)
        self.repaired += step is Step.REPAIR
        self.ahead += step is Step.AHEAD


def pull(
    url: str,
    cipher: str | Path,
    *,
    token: str | None = None,
    ca_file: Path | None = None,
    index: str | Path | None = None,
    new_index: bool = False,
    overwrite: bool = False,
    jobs: int = 4,
    retries: int = 7,
) -> PullReport:
    """Fetches the files that the folder lacks, has an older version of, or has let rot. It resumes.

    It takes no key, and deletes nothing. A bad file or a conflict is logged and the rest are fetched.

    Args:
        url: The server.
        cipher: The cipher folder, made if there is none.
        token: A token to read with, if the server has tokens.
        ca_file: A certificate to trust.
        index: A folder for the server's sealed index.
        new_index: Takes that index even if it did not grow from the last one seen.
        overwrite: Settles each conflict for the server's copy. Ours goes to the folder's trash.
        jobs: Downloads at a time.
        retries: For each request.
    """
    check_transfer(jobs, retries)
    _check_places(cipher, index)
    folder, report, failures = Path(cipher), PullReport(), BadFiles()
    failures.release()
    with Connection(url, token, ca_file, retries) as connection:
        (server := RemoteStore(connection)).require("evit pull")
        report.has_index = bool(server.info.get("sealed_index"))
        sealed = None if index is None else Download(index, connection, new_index=new_index)
        record = History(folder, server)
        total = server.info["images"] + server.info.get("sealed_files", 0)
        if next(server.files(), None) is None:
            raise EvitError(f"{server.url} holds no files: check the address")
        old = {image: heir.old_version for image, heir in successors(folder).items()}
        wanted = (theirs for theirs in server.files() if old.get(theirs.id) != theirs.version)
        work = partial(_attempt, partial(_fetch, server, folder, Trash(folder), record, overwrite))
        try:
            outcomes = read_ahead(work, wanted, 4 * jobs, ThreadPoolExecutor(jobs))
            with writing_into(folder), closing(outcomes):
                for theirs, step in tqdm(outcomes, total=total, unit="file", disable=None, leave=False):
                    if isinstance(step, Exception):
                        failures(theirs.id, step)
                        continue
                    report.count(step)
                    report.search_only += bool(theirs.search_only)
                    record.note(theirs.id, theirs.version)
                    if step in _REMARKS:
                        logger.warning("%s: %s", printable(theirs.id), _REMARKS[step])
            report.parts = sealed.run(jobs) if sealed else 0
        except ServerError as error:
            if not report.fetched:
                raise
            raise ServerError(
                f"{error} ({report.fetched} fetched; pull again to resume)", error.status
            ) from None
        finally:
            record.save()
    report.failed = failures.count
    return report


def _check_places(cipher: str | Path, index: str | Path | None) -> None:
    if "://" in str(cipher) or "://" in str(index):
        raise EvitError("an address was given for a folder: the order is evit pull URL CIPHER")
    if server_folder(Path(cipher)) or is_sealed_index(cipher):
        raise EvitError(f"{cipher} is an index: give a cipher folder, or a new one")
    if index is not None:
        ours, other = Path(cipher).resolve(), Path(index).resolve()
        if ours.is_relative_to(other) or other.is_relative_to(ours):
            raise EvitError(f"{index} and {cipher} overlap: put the index beside the cipher folder")


def _attempt(fetch: partial[Step], theirs: FileState) -> tuple[FileState, Step | Exception]:
    try:
        return theirs, fetch(theirs)
    except Exception as error:
        if not concerns_one_file(error):
            raise
        return theirs, error


def _fetch(
    server: RemoteStore, folder: Path, trash: Trash, record: History, overwrite: bool, theirs: FileState
) -> Step:
    target, past, ours = folder / theirs.id, record.past(theirs.id), None
    step = Step.RETURN if past.agreed == theirs.version else Step.ADD
    if target.is_dir():
        raise EvitError("a folder is in its place: move that")
    # A power cut can leave an empty file, which holds nothing to lose.
    if os.path.isfile(target) and not target.stat().st_size:
        target.unlink()
    if os.path.lexists(target):
        with suppress(EvitError):
            ours = Copy.of(peek(target))._replace(sha256=sha256_of(target))
        step = pull_step(ours, theirs, past, overwrite=overwrite)
    if step in (Step.KEEP, Step.AHEAD):
        return step
    with _downloaded(server, theirs, folder) as (staged, sha256):
        if ours and ours.sha256 == sha256:
            return Step.KEEP
        if step not in (Step.ADD, Step.RETURN):
            trash.put(theirs.id)
        if not publish(staged, str(target)):
            raise ConflictError("another run has just written this file: pull again")
    return step


@contextmanager
def _downloaded(server: RemoteStore, item: FileState, folder: Path) -> Iterator[tuple[str, str]]:
    """A file staged in `folder`, and its SHA-256, once it has proved to be the one that the server listed."""
    parts = item.id.split("/")
    if parts[0] in (VIEWS, LABELS) or any(part.startswith(PASSED_OVER) for part in parts):
        raise EvitError("its id is reserved in a cipher folder: fetch it by GET /images/ID")
    staged = stage(folder, ())
    try:
        server.download(item, staged)
        sha256, version = sha256_of(Path(staged)), None
        with suppress(EvitError):
            version = version_of(peek(Path(staged)))
        if item.sha256 not in (None, sha256) or version != item.version:
            raise EvitError(
                "what came is not the file that the server lists: try again, or push a sound copy"
            )
        yield staged, sha256
    finally:
        Path(staged).unlink(missing_ok=True)
