"""Compares a folder's files with a server's, batch by batch, and sends those that should go."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, as_completed
from dataclasses import dataclass, field

from evit_base.text import printable
from evit_jax.client.history import History
from evit_jax.client.reconcile import Copy, Step, push_step, sha256_of
from evit_jax.client.store import RemoteStore, concerns_one_file
from evit_jax.client.successors import Successor
from evit_jax.jpeg.folder import CipherFiles, check_id
from evit_jax.search.bad_files import BadFiles
from evit_jax.search.protocol import MAX_BATCH, FileState, peek, refuse_view

logger = logging.getLogger(__name__)

# What a server is asked to read for one answer, which must come before the connection gives up.
_BATCH_BYTES = 256 << 20


@dataclass
class Sending:
    """One push. `replace`, `overwrite` and `quick` are as there.

    Attributes:
        heirs: What `evit rekey` made of each old file.
        done: Is told of each file's step, or None if it failed.
        versions: Those of the files that were fit to send.
    """

    files: CipherFiles
    server: RemoteStore
    record: History
    heirs: dict[str, Successor]
    pool: Executor
    done: Callable[[Step | None], object]
    replace: bool
    overwrite: bool
    quick: bool
    failures: BadFiles = field(default_factory=BadFiles)
    versions: dict[str, str] = field(default_factory=dict)

    def run(self, photos: list[str]) -> None:
        for failure in self.files.failures():
            self.failures(*failure)
        noted = 0
        for batch in self._batches(photos):
            self.versions |= (versions := {image: ours.version for image, ours in batch.items()})
            if self.server.keeps_trash:
                batch = batch if self.quick else self._hashed(batch)
                held = self.server.check({i: ours.sha256 for i, ours in batch.items()}, read=not self.quick)
            else:
                held = self.server.infer(versions, self.record.versions)
            sends = {self.pool.submit(self._send, i, ours, held.get(i)): i for i, ours in batch.items()}
            for send in as_completed(sends):
                self._finish(sends[send], send)
            noted += sum(not held[image].stored for send, image in sends.items() if _was_kept(send))
        if noted:
            logger.warning(
                "warning: the server holds no copy of %d of these, but reads them from a folder on its own "
                "machine: evit index --copy, run there, makes it a backup",
                noted,
            )

    def _fail(self, image: str, error: Exception) -> None:
        if not concerns_one_file(error):
            raise error
        self.failures(image, error)
        self.done(None)

    def _batches(self, photos: list[str]) -> Iterator[dict[str, Copy]]:
        batch, size = {}, 0
        for image in photos:
            try:
                refuse_view(header := peek(self.files.path(check_id(image))))
            except Exception as error:
                self._fail(image, error)
                continue
            batch[image], size = Copy.of(header), size + header.file_length
            if len(batch) == MAX_BATCH or (size >= _BATCH_BYTES and not self.quick):
                yield batch
                batch, size = {}, 0
        if batch:
            yield batch

    def _hashed(self, batch: dict[str, Copy]) -> dict[str, Copy]:
        hashed = {}
        for image, ours in batch.items():
            try:
                hashed[image] = ours._replace(sha256=sha256_of(self.files.path(image)))
            except OSError as error:
                self._fail(image, error)
        return hashed

    def _send(self, image: str, ours: Copy, theirs: FileState | None) -> Step:
        if theirs and theirs.version != ours.version and not self.replace:
            return Step.AHEAD
        path = self.files.path(image)
        if not (theirs and theirs.version == ours.version and theirs.found is None):
            ours = ours._replace(sha256=ours.sha256 or sha256_of(path))
        if theirs and self.heirs.get(image) == (theirs.version, image, ours.version, ours.sha256):
            # The same photo under a new key: the point is that the old file does not linger.
            self.server.put(image, path, ours.sha256, theirs.version, trash=False)
            return Step.UPDATE
        past, has_trash = self.record.past(image), self.server.keeps_trash
        if (
            step := push_step(ours, theirs, past, overwrite=self.overwrite, has_trash=has_trash)
        ) is not Step.KEEP:
            self.server.put(image, path, ours.sha256, theirs.version if theirs else "", trash=True)
        return step

    def _finish(self, image: str, send: Future[Step]) -> None:
        try:
            step = send.result()
        except Exception as error:
            return self._fail(image, error)
        self.failures.release()
        if step is not Step.AHEAD:
            self.record.note(image, self.versions[image])
        if step is Step.REPAIR:
            logger.warning("%s: the server's copy was damaged or lost, and is repaired", printable(image))
        elif step is Step.RETURN:
            logger.warning("%s: had gone from the server, and is there again", printable(image))
        elif step is Step.DISPLACE:
            fate = "is in the server's trash" if self.server.keeps_trash else "is gone"
            logger.warning("%s: replaced another file of this id, which %s", printable(image), fate)
        self.done(step)


def _was_kept(send: Future[Step]) -> bool:
    return not send.exception() and send.result() is Step.KEEP
