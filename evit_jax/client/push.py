"""Brings a server up to date with a cipher folder and its sealed index."""

import json
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from itertools import islice
from pathlib import Path

from tqdm import tqdm

from evit_base.errors import EvitError, printable
from evit_base.versions import Verdict
from evit_jax.cipher.stored import UNRENDERED
from evit_jax.client.connection import Connection, RemoteStore, ServerError, check_transfer
from evit_jax.client.sealed.storage import Folder, History, ManifestVersion, Server, manifest_header
from evit_jax.features.source import list_files
from evit_jax.jpeg.folder import LABELS, SEALED_LABELS, CipherFiles, has_unsealed_labels, photo_of
from evit_jax.jpeg.header import Header
from evit_jax.search.protocol import (
    DELETED,
    MAX_BATCH,
    FileState,
    ManifestHeader,
    Tally,
    digest_of,
    files_digest,
    new_deletion,
    peek,
)
from evit_jax.search.sync import BadFiles, LocalFolder, Sender, attempt, conflict

logger = logging.getLogger(__name__)

_FULL = 507
_SERVER = "the server"


def push(
    cipher: str | Path,
    url: str,
    *,
    token: str | None = None,
    ca_file: Path | None = None,
    replace: bool = True,
    jobs: int = 4,
    retries: int = 7,
    index: str | Path | None = None,
    new_index: bool = False,
    overwrite: bool = False,
    quick: bool = False,
    delete: bool = False,
    yes: bool = False,
) -> Tally:
    """Uploads the files that the server lacks, has an older version of, or has let rot. It resumes.

    A bad file or a conflict is logged and the rest are sent. A plain photo never leaves this machine.

    Args:
        cipher: What `evit encrypt` wrote. Its labels are sent sealed, and its views are not sent.
        url: The server.
        token: A read-write token, if the server has tokens.
        ca_file: A certificate to trust.
        replace: Whether to send a file when the server has another under its id.
        jobs: Uploads at a time.
        retries: For each request. Seven span 24 seconds, which outlasts a server's restart.
        index: A sealed index of those files, to send after them.
        new_index: Lets it replace a sealed index that it did not grow from.
        overwrite: Settles each conflict for our copy. The server's goes to its trash.
        quick: Goes by headers and lengths, and so misses changed bytes in the files that are there.
        delete: Lists the files that this folder once sent or fetched, and no longer has.
        yes: Moves those to the server's trash, if nothing has failed.
    """
    check_transfer(jobs, retries, delete, yes)
    if overwrite and not replace:
        raise EvitError("--overwrite replaces what --ignore-existing keeps: give one of them")
    files, ids = list_files(cipher)
    if delete and files.only is not None:
        raise EvitError(f"{cipher} is one file: give --delete the whole cipher folder")
    photos, is_whole = [image for image in ids if not photo_of(image)], files.only is None
    labels = [SEALED_LABELS] if is_whole and files.holds(SEALED_LABELS) else []
    report, failures = Tally(), BadFiles()
    with (
        tqdm(total=len(photos), unit="file", disable=None, leave=False) as progress,
        Connection(
            url, token, ca_file, retries, lambda _: progress.set_postfix_str("retrying")
        ) as connection,
        connection.threads(jobs) as pool,
    ):
        server = RemoteStore(connection)
        folder = LocalFolder(files, server.id, server.url)
        keys = (header.fingerprint for header in _headers(files, photos))
        sealed = None if index is None else _IndexUpload(index, connection, keys, new_index=new_index)
        if _counts_as_sealed(files, photos):
            History(server.url, server.info).note_files()
        if not overwrite and (first := next(_headers(files, photos), None)):
            _refuse_retired_key(server, folder, first.fingerprint.hex())
        for failure in files.failures():
            failures(*failure)
        sender = Sender(folder, server, _SERVER, failures, overwrite, replace, quick)
        try:
            for step in sender.run([*photos, *labels], pool, 4 * jobs):
                report.count(step)
                progress.set_postfix_str("", refresh=False)
                progress.update()
            if sealed:
                report.parts = sealed.run(pool)
                if is_whole:
                    sealed.compare({i: version for i, version in sender.versions.items() if i not in labels})
            failures.finish(bool(report.written or report.unchanged or report.newer))
            if delete and failures.count:
                logger.info("nothing is deleted, since some files failed")
            elif delete:
                report.removed = _send_deletions(folder, server, failures, overwrite, yes)
        except ServerError as error:
            hints = [f"{report.written} uploaded; push again to resume"] if report.written else []
            if error.status == _FULL and server.info.get("trash"):
                hints.append("evit trash --empty --yes makes room")
            raise ServerError(f"{error}{''.join(f' ({hint})' for hint in hints)}", error.status) from None
    if is_whole and has_unsealed_labels(files.folder):
        failures(LABELS, EvitError("has no sealed copy to send: run evit encrypt again, or evit pull --key"))
    if server.unerased:
        cause = f"{server.unerased} keyless or old-key files stay in its trash, since it has no token"
        failures(server.url, EvitError(f"{cause}: run evit trash INDEX --empty --yes on its own folder"))
    if count := len(sender.keyless_trashed):
        logger.warning(
            "warning: %d keyless files gave way to sealed ones that may hold other photos, so they leak from "
            "the server's trash until: evit trash INDEX --empty --yes",
            count,
        )
    if server.info.get("sealed_index") and not sealed and (report.written or report.removed):
        logger.info("restores are checked against the server's sealed index: update it, and push --index")
    report.failed = failures.count
    return report


def _headers(files: CipherFiles, photos: list[str]) -> Iterator[Header]:
    """Those of the files that look sound."""
    for image in photos:
        with suppress(EvitError, OSError):
            yield peek(files.path(image))


def _counts_as_sealed(files: CipherFiles, photos: list[str]) -> bool:
    """A keyless folder seals what has no rendition, and marks each such file."""
    marked = sum(1 for _ in (files.folder / UNRENDERED).glob("*"))
    sealed = (header for header in _headers(files, photos) if header.is_sealed)
    return any(islice(sealed, marked, None))


def _refuse_retired_key(server: RemoteStore, folder: LocalFolder, key: str) -> None:
    """A copy of the folder from before a change of key would put files under the old key back."""
    was_there = any(not versions[-1].startswith(DELETED) for versions in folder.record.agreed.values())
    has_others = False
    for theirs in server.files():
        if theirs.deleted:
            with suppress(EvitError):
                if folder.files.holds(theirs.id):
                    was_there |= folder.read(theirs.id, whole=False).version == theirs.deleted_version
        elif theirs.key in (key, None) or theirs.version in folder.agreed(theirs.id, None, theirs):
            return
        else:
            has_others = True
    if was_there and has_others:
        raise EvitError(
            f"{server.url} no longer has any file under this folder's key, so the key may have been changed: "
            "pull into a new folder, or pass --overwrite to send them again"
        )


def _send_deletions(
    folder: LocalFolder, server: RemoteStore, fail: BadFiles, overwrite: bool, yes: bool
) -> int:
    """Lists the server's files that have left the folder and, with `yes`, removes and counts them."""
    known = folder.record.agreed.keys() | folder.record.sending.keys() | folder.successors.keys()
    absent = sorted(i for i in known if not folder.files.holds(i) and not os.path.lexists(folder.path / i))
    count = 0
    for start in range(0, len(absent), MAX_BATCH):
        batch = dict.fromkeys(absent[start : start + MAX_BATCH], "")
        for theirs in server.check_files(batch, read=False, deleted=True):
            is_gone = attempt(_send_deletion, folder, server, theirs, overwrite, yes)
            if isinstance(is_gone, Exception):
                fail(theirs.id, is_gone)
            else:
                count += is_gone and theirs.id != SEALED_LABELS
    if count and not yes:
        logger.info("%d would go: run again with --yes", count)
    if folder.successors and yes:
        _name_other_keys(folder.files, server)
    return count if yes else 0


def _send_deletion(
    folder: LocalFolder, server: RemoteStore, theirs: FileState, overwrite: bool, yes: bool
) -> bool:
    """A file goes to the trash. One under an old key is erased, once its successor is there and sound."""
    verdict = folder.compare(image := theirs.id, None, theirs, deleting=True)
    if verdict is Verdict.EQUAL:
        folder.agree(image, theirs.version)
    if verdict in (Verdict.EQUAL, Verdict.THEIRS) or image not in folder.record.agreed:
        return False
    erase = False
    if successor := folder.successors.get(image):
        for new in server.check_files({successor.id: successor.sha256}, read=yes, deleted=False):
            verdict = Verdict.DROPS_ORIGINAL if new.search_only and not theirs.search_only else verdict
            is_sound = (new.found if yes else new.sha256) == successor.sha256
            erase = is_sound and successor.old_version == theirs.version
    if verdict.is_conflict and not overwrite:
        cure = "--overwrite deletes it, or evit pull --overwrite fetches it"
        raise conflict(verdict, None, theirs, _SERVER, cure)
    if yes:
        folder.record.note(image, deletion := new_deletion(theirs.version), sending=True)
        server.delete(image, theirs.version, deletion, trash=not erase)
        folder.agree(image, deletion)
    if not (erase and yes):
        fate = "moved to the server's trash" if yes else "would go to the server's trash"
        logger.info("%s: %s", printable(image), "would be erased" if erase else fate)
    return True


def _name_other_keys(files: CipherFiles, server: RemoteStore) -> None:
    """After a change of key, says what on the server is still not under the new one."""
    keys = Counter((state.key, files.holds(state.id)) for state in server.files() if not state.deleted)
    ours = {key for key, is_ours in keys if is_ours}
    manifest = Server(server.connection).manifest()
    left = {
        "files that are not this folder's: pull them into a new folder, and rekey that too": sum(
            count for (key, _), count in keys.items() if key not in ours
        ),
        "files in its trash: evit trash --empty --yes erases them": sum(
            item.key not in ours for item in server.trashed()
        ),
        "sealed index: replace it with push --index --new-index": manifest
        and ManifestHeader.read(manifest).key not in ours,
    }
    for what, count in left.items():
        if count:
            logger.info("under another key, the server still has %d %s", count, what)


class _IndexUpload:
    """Sends a sealed index. Making one checks that it may replace the server's, before any file is sent.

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
        self._manifest, self._header = manifest, manifest_header(self._folder, manifest)
        if bytes.fromhex(self._header.key) not in keys:
            raise EvitError(
                f"no cipher file here is under the key of {index}: give the folder that it indexes"
            )
        present = self._server.manifest()
        self._replaces = "" if present is None else digest_of(present)
        if not new_index:
            self._check(index, present)
        # A server gains nothing by failing the upload.
        self._server.history.note_index()

    def _check(self, index: str | Path, present: bytes | None) -> None:
        url, cure = self._connection.url, "push the latest index, or pass --new-index to put this one there"
        try:
            theirs = None if present is None else ManifestVersion.of(present)
        except EvitError as error:
            raise EvitError(f"{url}: {error}; --new-index replaces it") from None
        there, here = (list(place.history.recall(self._header.key)) for place in (self._server, self._folder))
        ours = ManifestVersion.of(self._manifest)
        if theirs and ours in there and theirs != ours and theirs[:2] == ours[:2]:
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
        if files_digest(versions) != self._header.files:
            logger.warning(
                "warning: the index was not made from just these files, so some may not be found or saved: "
                "run evit index, and push again"
            )

    def _lacking(self) -> list[str]:
        parts, lacking = self._header.parts, []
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
        self._server.history.remember(self._manifest)
        return len(lacking)
