"""Compares a cipher folder with an index or a server, by the one rule of `evit_base.versions`. It has no key.

`LocalFolder` gathers what the rule needs: our copy, theirs, and the versions that the two have agreed on.
`Sender` acts on it for `push` and `index`, and `client.pull` does so in the other direction.
"""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple, Protocol, TypeVar

from evit_base.errors import NO_ROOM, EvitError, printable
from evit_base.locations import sha256_of
from evit_base.outputs import replace_file
from evit_base.versions import Copy, Verdict, decide
from evit_base.workers import read_ahead
from evit_jax.features.source import Failures
from evit_jax.jpeg.folder import SEALED_LABELS, Checksums, CipherFiles, check_id, deletion_mark
from evit_jax.jpeg.header import Header
from evit_jax.search.protocol import (
    DELETED,
    MAX_BATCH,
    ConflictError,
    FileState,
    Step,
    peek,
    refuse_view,
    version_of,
)
from evit_jax.search.store import FileStore

logger = logging.getLogger(__name__)

RECORDS = ".evit-pushed"
_REKEYED = "rekeyed.json"
_FORMAT, _TABLE_VERSION, _LOG_VERSION = "evit-pushed", 1, 2
_SENDING = "sending"
# What a server is asked to read for one answer, which must come before the connection gives up.
_BATCH_BYTES = 256 << 20
# Of a version's 16. Two random ones have so many in common once in 36 billion times.
_ALIKE_BYTES = 6
# With any other status the fault is not the file's, and the next one would fare no better.
_FAULT_OF_THE_FILE = {400, 404, 409, 410, 413, 414, 415, 422}

_Result = TypeVar("_Result")


class SyncLog:
    """The versions of each file that a cipher folder and one store have both held, oldest first.

    It is a log in the folder, which gains a line as each file completes. A line is also written before a
    file is sent, so that a kill cannot hide that the other side got it.

    Args:
        store: The store's id, which outlasts a change of address.
        url: Its address, by which a record of format 1 may know it.
    """

    def __init__(self, folder: Path, store: str, url: str = "") -> None:
        self._path = _record_path(folder, store, ".log")
        self.agreed: dict[str, list[str]] = {}
        self.sending: dict[str, set[str]] = {}
        self._lock, self.is_kept = Lock(), True
        # Format 1 had a table for each of these. They join the log when it is next written.
        names = url, f"copied to {store}", f"before, in {store}", store
        self._tables = [path for name in names if (path := _record_path(folder, name, ".json")).is_file()]
        self._unwritten = [list(pair) for path in self._tables for pair in _read_table(path).items()]
        self.exists = bool(self._tables) or self._path.is_file()
        for line in (*_read_log(self._path), *self._unwritten):
            self._apply(*line)

    def _apply(self, image_id: str, version: str, sending: str = "") -> None:
        if sending:
            self.sending.setdefault(image_id, set()).add(version)
        else:
            self.sending.pop(image_id, None)
            self.agreed.setdefault(image_id, []).append(version)

    def note(self, image_id: str, version: str, *, sending: bool = False) -> None:
        """Says that both sides hold this version or, with `sending`, that they may be about to."""
        if self.agreed.get(image_id, [])[-1:] == [version]:
            return
        with self._lock:
            self._apply(*(line := [image_id, version, *[_SENDING] * sending]))
            if not self.is_kept:
                return
            try:
                _append_log(self._path, [*self._unwritten, line])
                self._unwritten.clear()
                while self._tables:
                    self._tables.pop().unlink(missing_ok=True)
            except OSError as error:
                self.is_kept = False
                logger.warning(
                    "warning: cannot write %s (%s), so later edits will need --overwrite: make it writable",
                    *(self._path, error.strerror),
                )


def _record_path(folder: Path, name: str, suffix: str) -> Path:
    return folder / RECORDS / (hashlib.sha256(name.encode()).hexdigest()[:32] + suffix)


def _read_log(path: Path) -> Iterator[list[str]]:
    """A line that a power cut or rot has spoilt is passed over, which at worst makes a conflict."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            try:
                fields = json.loads(line)
            except ValueError:
                continue
            match fields:
                case {"version": int(version)} if version > _LOG_VERSION:
                    raise EvitError(f"{path} is of a newer format than this program's: upgrade evit-jax")
                case [str(), str()] | [str(), str(), "sending"]:
                    yield fields


def _append_log(path: Path, lines: Iterable[object]) -> None:
    """Each line begins with its newline, so that one which was cut short spoils no other."""
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        title = [] if file.tell() else [{"format": _FORMAT, "version": _LOG_VERSION}]
        file.write("".join(f"\n{json.dumps(line)}" for line in (*title, *lines)).encode())


def _read_table(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        fields = json.loads(path.read_bytes())
        newer, files = fields["version"] > _TABLE_VERSION, dict(fields["files"])
    except (ValueError, KeyError, TypeError):
        raise EvitError(f"{path}, a record of what this folder has sent, is damaged: delete it") from None
    if newer:
        raise EvitError(f"{path} is of a newer format than this program's: upgrade evit-jax")
    return files


class Successor(NamedTuple):
    """The file `id`, with that SHA-256, was verified to hold what an old file held at `old_version`."""

    old_version: str
    id: str
    version: str
    sha256: str


def successors(folder: Path) -> dict[str, Successor]:
    """What `evit rekey` made of each old file, by its old id."""
    path = folder / RECORDS / _REKEYED
    try:
        return {old: Successor(*fields) for old, fields in _read_table(path).items()}
    except TypeError:
        raise EvitError(f"{path} is damaged: run evit rekey again, or delete it") from None


def carry_records(
    old: Path,
    new: Path,
    renamed: Mapping[tuple[str, str], tuple[str, str]],
    is_deleted: Callable[[str], bool],
) -> None:
    """Makes a folder under a new key answer for the old one's files on every server.

    Args:
        renamed: From the id and version of each old file to those of the new, which has been verified.
        is_deleted: Whether an old id was deleted. One that was lost is not the new folder's to delete.
    """
    digests = {image_id: sha256_of(new / image_id) for image_id, _ in renamed.values()}
    earlier = {
        (image, successor.old_version): (successor.id, successor.version)
        for image, successor in successors(old).items()
    }
    latest = {first: renamed[second] for first, second in earlier.items() if second in renamed} | dict(
        renamed
    )
    fresh = {first[0]: Successor(first[1], *last, digests[last[0]]) for first, last in latest.items()}
    tables: dict[str, dict[str, Any]] = {_REKEYED: successors(new) | fresh}
    for path in (old / RECORDS).glob("[0-9a-f]" * 32 + ".*"):
        if (target := new / RECORDS / path.name).exists():
            continue
        lines = _read_log(path) if path.suffix == ".log" else _read_table(path).items()
        ours = [line for line in lines if line[0] in fresh or is_deleted(line[0])]
        if path.suffix == ".log":
            _append_log(target, ours)
        elif not target.with_suffix(".log").exists():
            tables[path.name] = {image_id: version for image_id, version in ours}
    for name, files in tables.items():
        fields = {"format": _FORMAT, "version": _TABLE_VERSION, "files": files}
        replace_file(new / RECORDS / name, json.dumps(fields, separators=(",", ":"), sort_keys=True).encode())


class Ours(NamedTuple):
    """A file of the cipher folder.

    Attributes:
        header: None if the file is cut, or is no cipher file.
        sha256: Of its bytes now; "" if they have not been read.
        expected: What that was when the file was written, if it is known.
        verified: Whether a key, and not only a server, has vouched for `expected`.
    """

    header: Header | None
    sha256: str = ""
    expected: str | None = None
    verified: bool = False

    @property
    def version(self) -> str:
        return version_of(self.header) if self.header else ""

    @property
    def is_sealed(self) -> bool:
        return bool(self.header and self.header.is_sealed)

    @property
    def is_corrupt(self) -> bool:
        return bool(self.sha256 and self.expected and self.sha256 != self.expected)


def is_same(version: str, other: str) -> bool:
    """Whether two versions are one, even if a header has rotted: those of two files share hardly a byte."""
    pairs = ((version[at : at + 2], other[at : at + 2]) for at in range(0, len(version), 2))
    return sum(ours == theirs for ours, theirs in pairs) >= _ALIKE_BYTES


class LocalFolder:
    """Our side: a cipher folder, and what it knows of the store with the id `store`. Safe from threads."""

    def __init__(self, files: CipherFiles, store: str, url: str = "") -> None:
        self.files, self.path = files, files.folder
        self.record, self.successors = SyncLog(self.path, store, url), successors(self.path)
        # One file may lie anywhere, and says nothing of the folder around it.
        self.record.is_kept = files.only is None or self.record.exists
        self.checksums, self._digests = Checksums(self.path), {}
        if files.served is not None:
            with FileStore(self.path) as source:
                self._digests = {entry.id: entry.sha256 for entry in source.entries()}

    def read(self, image_id: str, *, whole: bool = True) -> Ours:
        """Raises EvitError if the file has no sound header or length. Unless `whole`, it reads no more."""
        path = self.files.path(check_id(image_id))
        try:
            refuse_view(header := peek(path))
            sha256 = sha256_of(path) if whole else ""
        except OSError as error:
            raise EvitError(f"cannot be read ({error.strerror}): restore it from a copy") from error
        if verified := self.checksums.expected(image_id, header.nonce, verified=True):
            return Ours(header, sha256, verified, verified=True)
        return Ours(
            header, sha256, self._digests.get(image_id) or self.checksums.expected(image_id, header.nonce)
        )

    def agree(self, image_id: str, version: str) -> None:
        """Records that both sides now hold this version."""
        self.record.note(image_id, version)
        if not version.startswith(DELETED):
            with suppress(OSError):
                deletion_mark(self.path, image_id).unlink()

    def is_renamed(self, image_id: str) -> bool:
        """Whether `rekey` has given this id's photo another."""
        return image_id in self.successors and self.successors[image_id].id != image_id

    def is_earlier_form(self, ours: Ours | None, theirs: FileState) -> bool:
        """Whether a key has shown that our file holds the very original that theirs does."""
        successor = self.successors.get(theirs.id)
        if successor and successor.old_version == theirs.version:
            return ours is None or (successor.id, successor.version) == (theirs.id, ours.version)
        return bool(
            ours
            and ours.header
            and theirs.version in self.checksums.earlier_forms(theirs.id, ours.header.nonce)
        )

    def agreed(self, image_id: str, ours: Ours | None, theirs: FileState | None) -> list[str]:
        """The record's versions, and theirs if it proves to be one that came from here."""
        versions = self.record.agreed.get(image_id, [])
        if theirs and (
            theirs.version in self.record.sending.get(image_id, ())
            or (theirs.version not in versions and self.is_earlier_form(ours, theirs))
        ):
            self.record.note(image_id, theirs.version)
            versions = self.record.agreed[image_id]
        if theirs and theirs.deleted and versions:
            # The version that was deleted is an earlier one, even to a folder that never held it.
            return [theirs.deleted_version, *versions]
        return versions

    def compare(
        self, image_id: str, ours: Ours | None, theirs: FileState | None, *, deleting: bool = False
    ) -> Verdict:
        """Which copy wins. With `deleting`, a file that is not here counts as deleted, whatever took it."""
        agreed = self.agreed(image_id, ours, theirs)
        last = agreed[-1] if agreed else ""
        other = theirs and Copy(
            theirs.version,
            sealed=theirs.sealed,
            search_only=bool(theirs.search_only),
            deleted=theirs.deleted,
            damaged=theirs.found == "" or len({theirs.found, theirs.sha256} - {None}) > 1,
        )
        if ours is None:
            if last.startswith(DELETED):
                return decide(Copy(last, deleted=True), other, agreed)
            is_deleted = deleting or self.is_renamed(image_id) or deletion_mark(self.path, image_id).exists()
            return decide(Copy(DELETED, deleted=True) if is_deleted else None, other, agreed)
        if ours.header is None:
            return decide(Copy("" if last.startswith(DELETED) else last, damaged=True), other, agreed)
        own = Copy(ours.version, ours.header.is_sealed, ours.header.search_only, damaged=ours.is_corrupt)
        if theirs and other and is_same(ours.version, theirs.version):
            if ours.sha256:
                sound = _sound_digest(ours, theirs, agreed)
                own = own._replace(version=theirs.version, damaged=ours.sha256 != sound)
                other = other._replace(
                    damaged=not sound or bool({theirs.sha256, theirs.found} - {None, sound})
                )
            # A damaged header tells nothing of what a file holds.
            own = own._replace(sealed=other.sealed, search_only=other.search_only)
        elif twin := next((each for each in agreed if is_same(ours.version, each)), None):
            own = own._replace(
                version=twin, damaged=own.damaged or (twin != ours.version and not ours.verified)
            )
        return decide(own, other, agreed)


def _sound_digest(ours: Ours, theirs: FileState, agreed: list[str]) -> str | None:
    """The SHA-256 that two copies of one version should have, or None if they differ and nothing tells."""
    if not ours.verified and theirs.sha256 and theirs.version in agreed:
        return theirs.sha256
    if ours.expected:
        return ours.expected
    # A file that arrived before there were digests has only its present bytes to go by.
    other = theirs.sha256 or theirs.found or ours.sha256
    return other if (other, theirs.version) == (ours.sha256, ours.version) else None


def conflict(
    verdict: Verdict, ours: Ours | None, theirs: FileState | None, place: str, cure: str
) -> ConflictError:
    """The error for a file that is left as it is. `place` is what to call the other side."""
    if theirs and theirs.deleted and verdict is not Verdict.THEIRS_WENT_BACK:
        ours_is = {Verdict.THEIRS: "still here", Verdict.OURS_WENT_BACK: "here again, as from a stale source"}
        cause = f"it has been deleted on {place}, and ours is {ours_is.get(verdict, 'new or edited')}"
    elif ours is None and verdict is Verdict.UNRELATED:
        cause = f"it has been deleted here, but {place} has another photo or edit under this id"
    elif theirs and theirs.id == SEALED_LABELS and verdict is Verdict.UNRELATED:
        cause = f"{place} has other labels: to join them, evit pull --overwrite and encrypt with --labels"
    else:
        cause = {
            Verdict.THEIRS: f"ours is not what {place} was given: if damaged, evit pull mends it",
            Verdict.OURS_WENT_BACK: "ours has gone back to an earlier version, as from a stale source",
            Verdict.THEIRS_WENT_BACK: f"{place} has gone back to an earlier version",
            Verdict.DAMAGED: f"ours or {place}'s is damaged, and the other cannot mend it: see evit verify",
            Verdict.DROPS_ORIGINAL: "the newer copy is search-only, and the older holds an original",
            Verdict.UNSEALS: "the newer copy is keyless, and the older is sealed",
        }.get(verdict, f"{place} has another photo or edit under this id")
    return ConflictError(f"{cause}; {cure}")


class BadFiles(Failures):
    """Names and counts the files that a batch has to leave out, but only once some file has been good."""

    def __init__(self) -> None:
        super().__init__(self._log)
        self.count = 0

    def __call__(self, image: str, error: Exception) -> None:
        if isinstance(error, ConflictError):
            # The file itself is good, and each conflict must be named.
            self.release()
        cause = error.strerror if isinstance(error, OSError) else None
        super().__call__(image, EvitError(cause or str(error)))

    def _log(self, image: str, error: EvitError) -> None:
        logger.error("%s: %s", printable(image), error)
        self.count += 1

    def finish(self, any_good: bool) -> None:
        """Logs what was held back. If no file was good, raises one error for them all instead."""
        if any_good:
            self.release()
        list(self.watch([]))


def attempt(work: Callable[..., _Result], *arguments: Any) -> _Result | Exception:
    """Returns an error that concerns only one file, and raises one that would stop every other too."""
    try:
        return work(*arguments)
    except EvitError as error:
        if getattr(error, "status", 400) not in _FAULT_OF_THE_FILE:
            raise
        return error
    except OSError as error:
        if error.errno in NO_ROOM:
            raise
        return error


class Store(Protocol):
    """What an index and a server's client both do."""

    def check_files(self, digests: Mapping[str, str], *, read: bool, deleted: bool) -> list[FileState]: ...

    def put_file(self, image_id: str, path: Path, *, replaces: str, sha256: str, trash: bool) -> None: ...


@dataclass
class Sender:
    """Sends a folder's files to a store, which messages call `place`. The options are those of `push`.

    Attributes:
        versions: Those of the files that were fit to send.
        keyless_trashed: The keyless files that gave way to sealed ones which may hold other photos.
    """

    folder: LocalFolder
    store: Store
    place: str
    failures: BadFiles
    overwrite: bool = False
    replace: bool = True
    quick: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    keyless_trashed: list[str] = field(default_factory=list)

    def run(self, ids: Iterable[str], pool: Executor | None = None, ahead: int = 1) -> Iterator[Step]:
        """Yields what became of each file but the labels. Bad files and conflicts go to `failures`."""

        def work(pair: tuple[str, Ours, FileState | None]) -> tuple[str, Step | Exception]:
            return pair[0], attempt(self._send, *pair)

        for image, step in read_ahead(work, self._pairs(ids), ahead, pool and nullcontext(pool)):
            if isinstance(step, Exception):
                self.failures(image, step)
                continue
            self.failures.release()
            if step is Step.REPAIRED:
                logger.info(
                    "%s: %s's copy was damaged or lost, and is repaired", printable(image), self.place
                )
            if image != SEALED_LABELS:
                yield step

    def _pairs(self, ids: Iterable[str]) -> Iterator[tuple[str, Ours, FileState | None]]:
        for batch in self._batches(ids):
            digests = {image: ours.sha256 for image, ours in batch.items()}
            held = {s.id: s for s in self.store.check_files(digests, read=not self.quick, deleted=True)}
            yield from ((image, ours, held.get(image)) for image, ours in batch.items())

    def _batches(self, ids: Iterable[str]) -> Iterator[dict[str, Ours]]:
        batch, size = {}, 0
        for image in ids:
            ours = attempt(partial(self.folder.read, whole=not self.quick), image)
            if isinstance(ours, Exception):
                self.failures(image, ours)
                continue
            batch[image], self.versions[image] = ours, ours.version
            size += ours.header.file_length if ours.header and not self.quick else 0
            if len(batch) == MAX_BATCH or size >= _BATCH_BYTES:
                yield batch
                batch, size = {}, 0
        if batch:
            yield batch

    def _send(self, image: str, ours: Ours, theirs: FileState | None) -> Step:
        replaces = theirs.version if theirs else ""
        if theirs and not theirs.stored and (theirs.version == ours.version or theirs.found == ""):
            # The index only notes where a file is, which is no backup.
            theirs = None
        if not ours.sha256 and not (theirs and theirs.version == ours.version and theirs.found is None):
            ours = self.folder.read(image)
        verdict = self.folder.compare(image, ours, theirs)
        if verdict is Verdict.EQUAL:
            self.folder.agree(image, ours.version)
            return Step.UNCHANGED
        step = Step.ADDED
        if theirs and not theirs.deleted:
            step = Step.REPAIRED if is_same(ours.version, theirs.version) else Step.REPLACED
        if step is Step.REPLACED and (verdict is Verdict.THEIRS or not self.replace):
            return Step.NEWER if verdict is Verdict.THEIRS else Step.UNCHANGED
        if ours.is_corrupt:
            raise ConflictError(
                "damaged, for its SHA-256 is not the one that it was written with: "
                "evit pull mends it from a server that has it, or evit encrypt from its photo"
            )
        if verdict is not Verdict.OURS and not self.overwrite:
            cure = f"--overwrite puts ours on {self.place}"
            if theirs and theirs.deleted:
                cure = f"evit pull --delete --yes deletes ours, or {cure}"
            raise conflict(verdict, ours, theirs, self.place, cure)
        self.folder.record.note(image, ours.version, sending=True)
        path, trash = self.folder.files.path(image), not (theirs and self._must_erase(ours, theirs))
        self.store.put_file(image, path, replaces=replaces, sha256=ours.sha256, trash=trash)
        self.folder.agree(image, ours.version)
        if trash and step is Step.REPLACED and theirs and ours.is_sealed and not theirs.sealed:
            self.keyless_trashed.append(image)
        return step

    def _must_erase(self, ours: Ours, theirs: FileState) -> bool:
        """Whether theirs is the same photo as ours, but keyless where ours is sealed, or under an old key."""
        if not (ours.header and self.folder.is_earlier_form(ours, theirs)):
            return False
        return (ours.header.is_sealed and not theirs.sealed) or ours.header.fingerprint.hex() != theirs.key
