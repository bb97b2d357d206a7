"""Brings a server up to date with a cipher folder."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from evit_jax.client.connection import Connection, ServerError, check_transfer
from evit_jax.client.deletion import carry_deletions
from evit_jax.client.history import History
from evit_jax.client.reconcile import Step
from evit_jax.client.sealed.places import note_sealed
from evit_jax.client.sealed.transfer import Upload
from evit_jax.client.sending import Sending
from evit_jax.client.store import RemoteStore
from evit_jax.client.successors import successors
from evit_jax.errors import EvitError
from evit_jax.features.source import list_files
from evit_jax.jpeg.folder import CipherFiles, photo_of
from evit_jax.jpeg.header import Header
from evit_jax.search.protocol import peek

logger = logging.getLogger(__name__)

_FULL = 507


@dataclass
class PushReport:
    """How many files were sent, were already there, or were refused.

    Attributes:
        replaced: Those of `uploaded` that took the place of another file.
        parts: What was sent of a sealed index.
        repaired: Those of `uploaded` that took the place of a damaged or lost copy.
        deleted: The server's files that went because they have left the folder.
        to_delete: Those that would go, were it confirmed.
    """

    uploaded: int = 0
    replaced: int = 0
    present: int = 0
    failed: int = 0
    parts: int = 0
    repaired: int = 0
    deleted: int = 0
    to_delete: int = 0

    def count(self, step: Step | None) -> None:
        self.present += step in (Step.KEEP, Step.AHEAD)
        self.uploaded += step not in (Step.KEEP, Step.AHEAD, None)
        self.replaced += step in (Step.UPDATE, Step.DISPLACE)
        self.repaired += step is Step.REPAIR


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
) -> PushReport:
    """Uploads the files that the server lacks, has an older version of, or has let rot. It resumes.

    A bad file or a conflict is logged and the rest are sent. A plain photo never leaves this machine.

    Args:
        cipher: What `evit encrypt` wrote. Views and labels are not sent.
        url: The server.
        token: A read-write token, if the server has tokens.
        ca_file: A certificate to trust.
        replace: Whether to send a file when the server has another under its id.
        jobs: Uploads at a time.
        retries: For each request. Seven span 24 seconds, which outlasts a server's restart.
        index: A sealed index of those files, to send after them.
        new_index: Lets it replace a sealed index that it did not grow from.
        overwrite: Settles each conflict for our copy. The server's goes to its trash.
        quick: Goes by headers and lengths, and so misses changed bytes.
        delete: Lists the files that this folder once sent and no longer has.
        yes: Moves those to the server's trash, if nothing has failed.
    """
    check_transfer(jobs, retries)
    if overwrite and not replace:
        raise EvitError("--overwrite replaces what --ignore-existing keeps: give one of them")
    if yes and not delete:
        raise EvitError("--yes only confirms --delete: give both, or neither")
    files, ids = list_files(cipher)
    if delete and files.only is not None:
        raise EvitError(f"{cipher} is one file: give --delete the whole cipher folder")
    photos = [image for image in ids if not photo_of(image)]
    with (
        tqdm(total=len(photos), unit="file", disable=None, leave=False) as progress,
        Connection(
            url, token, ca_file, retries, lambda _: progress.set_postfix_str("retrying")
        ) as connection,
        ThreadPoolExecutor(jobs) as pool,
    ):
        server = RemoteStore(connection)
        if delete:
            server.require("--delete")
        if index is not None and "sealed_index" not in server.info:
            raise EvitError(f"{connection.url} cannot keep a sealed index: upgrade evit-jax there")
        keys = (header.fingerprint for header in _headers(files, photos))
        sealed = None if index is None else Upload(index, connection, keys, new_index=new_index)
        if any(_headers(files, photos)) and all(header.is_sealed for header in _headers(files, photos)):
            note_sealed(connection.url, server.info)
        record, heirs, report = History(files.folder, server), successors(files.folder), PushReport()

        if record.versions and server.keeps_trash and not overwrite:
            _refuse_retired(server, record, next(_headers(files, photos), None))

        def done(step: Step | None) -> None:
            report.count(step)
            progress.set_postfix_str("", refresh=False)
            progress.update()

        run = Sending(files, server, record, heirs, pool, done, replace, overwrite, quick)
        try:
            run.run(photos)
            if sealed:
                report.parts = sealed.run(pool)
                if files.only is None:
                    sealed.compare(run.versions)
            run.failures.finish(bool(report.uploaded or report.present))
            if delete and run.failures.count:
                logger.warning("nothing is deleted, since some files failed")
            elif delete:
                gone = carry_deletions(files, server, record, heirs, run.failures, yes=yes)
                report.deleted, report.to_delete = (gone, 0) if yes else (0, gone)
        except ServerError as error:
            hints = [f"{report.uploaded} uploaded; push again to resume"] if report.uploaded else []
            if error.status == _FULL and server.info.get("trash"):
                hints.append(f"evit trash {server.url} --empty --yes makes room")
            raise ServerError(f"{error}{''.join(f' ({hint})' for hint in hints)}", error.status) from None
        finally:
            connection.abandon()
            pool.shutdown(cancel_futures=True)
            # One file may lie anywhere, and says nothing of the folder around it.
            if files.only is None or record.exists:
                record.save()
    report.failed = run.failures.count
    return report


def _refuse_retired(server: RemoteStore, record: History, header: Header | None) -> None:
    """A copy of the folder from before a change of key would put every old file back."""
    key, seen = header and header.fingerprint.hex(), False
    for theirs in server.files():
        if theirs.id in record.versions or theirs.key == key:
            return
        seen = True
    if seen:
        raise EvitError(
            f"{server.url} no longer has any file of this folder or its key, so the key may have been "
            "changed: pull into a new folder, or pass --overwrite to send them again"
        )


def _headers(files: CipherFiles, photos: list[str]) -> Iterator[Header]:
    """Those of the files that look sound."""
    for image in photos:
        with suppress(EvitError, OSError):
            yield peek(files.path(image))
