"""Fetches a server's files into a cipher folder, and checks them against its sealed index."""

import logging
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from tqdm import tqdm

from evit_base.errors import EvitError, printable, printable_name
from evit_base.locations import sha256_of
from evit_base.outputs import publish, replace_durably, stage, writing_into
from evit_base.versions import TRASH, Trash, Verdict
from evit_base.workers import read_ahead
from evit_jax.cipher.keys import Key, OwnerKey
from evit_jax.cipher.stored import decrypt_file, read_record, sync_labels
from evit_jax.client.connection import Connection, RemoteStore, ServerError, check_transfer
from evit_jax.client.sealed.index import read_sealed
from evit_jax.client.sealed.storage import ManifestVersion, Server, check_index_folder, manifest_header
from evit_jax.jpeg.folder import (
    IGNORED_PREFIXES,
    LABELS,
    SEALED_LABELS,
    VIEWS,
    CipherFiles,
    deletion_mark,
    server_folder,
)
from evit_jax.jpeg.header import Header
from evit_jax.search.protocol import (
    ConflictError,
    DamagedManifestError,
    FileState,
    Step,
    Tally,
    digest_of,
    files_digest,
    peek,
    version_of,
)
from evit_jax.search.store import PartStore, is_sealed_index
from evit_jax.search.sync import BadFiles, LocalFolder, Ours, attempt, conflict, is_same

logger = logging.getLogger(__name__)

_SERVER = "the server"
_REMARKS = {
    Step.REPAIRED: f"our copy was damaged, so the server's has replaced it, and ours is in {TRASH}",
    Step.REPLACED: "the server's version has replaced ours",
    Step.REMOVED: f"deleted on the server, so ours is now in {TRASH}",
}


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
    key: OwnerKey | None = None,
    delete: bool = False,
    yes: bool = False,
) -> Tally:
    """Fetches the files that the folder lacks, has an older version of, or has let rot. It resumes.

    A bad file or a conflict is logged and the rest are fetched. The server's files are checked against its
    sealed index, if it has one.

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
        key: Names each file that differs from the sealed index, and opens the labels. It is never sent.
        delete: With `yes`, moves the files that the server has deleted to the folder's trash. Otherwise
            each of them is a failure.
    """
    check_transfer(jobs, retries, delete, yes)
    _check_places(cipher, index)
    path, report, failures, listed = Path(cipher), Tally(), BadFiles(), []
    failures.release()
    with Connection(url, token, ca_file, retries) as connection:
        server = RemoteStore(connection)
        has_index, labels = server.info.get("sealed_index"), None
        sealed = None if index is None else _IndexDownload(index, connection, new_index=new_index)
        if not (first := list(islice(listing := server.files(), 1))) and not has_index:
            raise EvitError(f"{server.url} holds no files: check the address")
        receiver = _Receiver(
            LocalFolder(CipherFiles(path), server.id, server.url), server, Trash(path), key, overwrite, yes
        )

        def receive(theirs: FileState) -> tuple[FileState, Step | Exception]:
            return theirs, attempt(receiver.receive, theirs)

        total = server.info["images"] + server.info.get("sealed_files", 0)
        try:
            with writing_into(path), connection.threads(jobs) as pool:
                outcomes = read_ahead(receive, chain(first, listing), 4 * jobs, nullcontext(pool))
                for theirs, step in tqdm(outcomes, total=total, unit="file", disable=None, leave=False):
                    if isinstance(step, Exception):
                        failures(theirs.id, step)
                    elif step in _REMARKS:
                        logger.info("%s: %s", printable(theirs.id), _REMARKS[step])
                    if theirs.id == SEALED_LABELS:
                        labels = step
                        continue
                    # A conflict is no fault of the server's copy, as a file that cannot be fetched is.
                    if not theirs.deleted and isinstance(step, Step | ConflictError):
                        listed.append(theirs)
                    if isinstance(step, Step) and (step is not Step.UNCHANGED or not theirs.deleted):
                        report.count(step)
            with connection.threads(jobs) as pool:
                report.parts = sealed.run(pool) if sealed else 0
            faults = _check_restore(connection, listed, key, new_index)
        except ServerError as error:
            hint = f" ({report.written} fetched; pull again to resume)" if report.written else ""
            raise ServerError(f"{error}{hint}", error.status) from None
    if key and (cause := attempt(sync_labels, path, key)):
        failures(LABELS, cause)
    elif not key and labels and (labels is Step.REPLACED or not (path / LABELS).exists()):
        logger.info("the server's %s is here, sealed: evit pull --key, or evit decrypt, opens it", LABELS)
    if search_only := sum(bool(theirs.search_only) for theirs in listed):
        logger.info("%d of the server's files are search-only, with no original", search_only)
    if has_index and not sealed:
        logger.info("the server also has a sealed index: --index FOLDER fetches it")
    for fault in faults:
        logger.error("%s", fault)
    report.failed = failures.count + len(faults)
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


@dataclass
class _Receiver:
    folder: LocalFolder
    server: RemoteStore
    trash: Trash
    key: OwnerKey | None
    overwrite: bool
    delete: bool

    def receive(self, theirs: FileState) -> Step:
        image, parts = theirs.id, theirs.id.split("/")
        is_reserved = parts[0] in (VIEWS, LABELS) or any(part.startswith(IGNORED_PREFIXES) for part in parts)
        if is_reserved and image != SEALED_LABELS:
            if theirs.deleted:
                return Step.UNCHANGED
            raise EvitError("its id is reserved in a cipher folder: fetch it by GET /images/ID")
        verdict = self.folder.compare(image, ours := self._ours(theirs), theirs)
        # With no digest on either side, only fetching the file shows whether the two differ.
        may_differ = self.overwrite and ours and not (ours.expected or theirs.sha256)
        if verdict is Verdict.EQUAL and not may_differ:
            self.folder.agree(image, theirs.version)
            return Step.UNCHANGED
        takes_back = self.overwrite and not ours and not self.folder.is_renamed(image)
        if verdict is Verdict.OURS and not takes_back:
            return Step.NEWER
        if theirs.deleted:
            return self._delete(verdict, ours, theirs)
        if verdict.is_conflict and not self.overwrite and (ours or verdict is not Verdict.DAMAGED):
            raise conflict(verdict, ours, theirs, _SERVER, "--overwrite takes the server's")
        step = self._fetch(ours, theirs)
        self.folder.agree(image, theirs.version)
        return step

    def _ours(self, theirs: FileState) -> Ours | None:
        if (target := self.folder.path / theirs.id).is_dir():
            if theirs.deleted:
                return None
            raise EvitError("a folder is in its place: move that")
        # A power cut can leave an empty file, which holds nothing to lose.
        if os.path.isfile(target) and not target.stat().st_size:
            target.unlink()
        if not os.path.lexists(target):
            return None
        try:
            return self.folder.read(theirs.id)
        except EvitError:
            return Ours(None)

    def _delete(self, verdict: Verdict, ours: Ours | None, theirs: FileState) -> Step:
        if not self.delete or (verdict.is_conflict and not self.overwrite):
            flags = "--delete --yes --overwrite" if verdict.is_conflict else "--delete --yes"
            cure = f"{flags} moves ours to the trash, or evit push --overwrite puts it back"
            raise conflict(verdict, ours, theirs, _SERVER, cure)
        (mark := deletion_mark(self.folder.path, theirs.id)).parent.mkdir(exist_ok=True)
        mark.touch()
        self.trash.put(theirs.id)
        self.folder.agree(theirs.id, theirs.version)
        return Step.REMOVED

    def _fetch(self, ours: Ours | None, theirs: FileState) -> Step:
        target = self.folder.path / theirs.id
        with self._downloaded(theirs) as (staged, header, sha256):
            if ours and ours.sha256 == sha256:
                return Step.UNCHANGED
            self.folder.checksums.add(theirs.id, header.nonce, sha256, verified=False)
            if ours is None:
                if not publish(staged, str(target)):
                    raise ConflictError("another run has just written this file: pull again")
                return Step.ADDED
            if ours.header and header.is_sealed > ours.is_sealed and self._is_same_photo(target, staged):
                self.folder.checksums.add_earlier_form(theirs.id, header.nonce, ours.header.nonce)
            else:
                self.trash.keep(theirs.id)
            replace_durably(staged, target)
        return Step.REPLACED if ours.header and not is_same(ours.version, theirs.version) else Step.REPAIRED

    def _is_same_photo(self, old: Path, new: str) -> bool:
        """Only the key can tell. No server is trusted to say what may be erased."""
        with suppress(EvitError):
            if self.key:
                return read_record(old, self.key)[1].digest == decrypt_file(new, self.key).record.digest
        return False

    @contextmanager
    def _downloaded(self, theirs: FileState) -> Iterator[tuple[str, Header, str]]:
        """A staged file, its header and its SHA-256, once it has proved to be the one that was listed."""
        staged, header = stage(self.folder.path, ()), None
        try:
            self.server.download(theirs, staged)
            sha256 = sha256_of(staged)
            with suppress(EvitError):
                header = peek(Path(staged))
            if not (
                header
                and (version_of(header), header.is_sealed, header.search_only)
                == (theirs.version, theirs.sealed, theirs.search_only)
                and theirs.sha256 in (None, sha256)
                and self.folder.checksums.expected(theirs.id, header.nonce, verified=True) in (None, sha256)
            ):
                raise EvitError(
                    "what came is damaged, or is not the file that the server lists: push a sound copy"
                )
            yield staged, header, sha256
        finally:
            Path(staged).unlink(missing_ok=True)


class _IndexDownload:
    """Fetches a sealed index. Making one checks that it may replace the folder's, before any file is fetched.

    It takes no key, so the seals are checked when the index is first used.

    Args:
        new_index: Takes the server's even if it did not grow from the last one seen.
    """

    def __init__(self, index: str | Path, connection: Connection, *, new_index: bool = False) -> None:
        self._server = Server(connection)
        if (manifest := self._server.manifest()) is None:
            raise EvitError(
                f"{connection.url} holds no sealed index: leave --index out, and make one with evit index"
            )
        self._manifest, self._header = manifest, manifest_header(self._server, manifest, check=not new_index)
        self._store = PartStore(check_index_folder(index, self._header.parts))
        self._present, objection = self._store.manifest(), None
        with suppress(DamagedManifestError):
            objection = ManifestVersion.of(self._present or b"").objection(manifest)
        if objection and not new_index:
            raise EvitError(
                f"the sealed index at {connection.url} {objection} the one in {index}: push the latest, "
                "or pass --new-index to take this one"
            )

    def _fetch(self, digest: str) -> str:
        return self._store.put(self._server.download(digest))

    def run(self, pool: Executor) -> int:
        """Fetches the parts that the folder lacks, and then puts the manifest in place. It counts them."""
        lacking = self._store.missing(self._header.parts)
        list(tqdm(pool.map(self._fetch, lacking), total=len(lacking), unit="part", disable=None, leave=False))
        self._store.folder.mkdir(parents=True, exist_ok=True)
        self._store.commit(self._manifest, None if self._present is None else digest_of(self._present))
        return len(lacking)


def _check_restore(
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
            return [f"{gone}: {cure}"] if server.history.had_index and not new_index else []
        header = manifest_header(server, manifest, check=not new_index)
        held = {file.id: file.version for file in files if file.key == header.key}
        if not isinstance(key, OwnerKey):
            differ = f"the files at {server.name} are not those of its sealed index, so some may be lost"
            return [] if files_digest(held) == header.files else [f"{differ}: pull with --key to name them"]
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
        "if you changed it, run evit index and evit push --index"
        for image in wrong
    ]
