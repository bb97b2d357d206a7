"""Removes from a server the files that have left the folder which sent them."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from evit_base.text import printable
from evit_jax.client.history import History
from evit_jax.client.sealed.places import Server
from evit_jax.client.store import RemoteStore, concerns_one_file
from evit_jax.client.successors import Successor
from evit_jax.jpeg.folder import CipherFiles
from evit_jax.search.bad_files import BadFiles
from evit_jax.search.parts import Outline
from evit_jax.search.protocol import MAX_BATCH, FileState

logger = logging.getLogger(__name__)


def carry_deletions(
    files: CipherFiles,
    server: RemoteStore,
    record: History,
    heirs: Mapping[str, Successor],
    fail: BadFiles,
    *,
    yes: bool,
) -> int:
    """Lists and counts the files that should go and, with `yes`, removes them.

    Only those go that the server still has as this folder left them. They go to its trash, but for a file
    under an old key, which is erased once the server is seen to hold the new one, sound.
    """
    absent = sorted(
        image
        for image in record.versions.keys() | heirs.keys()
        if not files.holds(image) and not os.path.lexists(files.folder / image)
    )
    count = erased = 0
    for image, theirs in _states(server, absent):
        heir = heirs.get(image)
        is_old = bool(heir and theirs and heir.old_version == theirs.version)
        if theirs is None or not (is_old or record.versions.get(image) == theirs.version):
            if theirs:
                logger.warning("%s: stays, since it has changed on the server", printable(image))
            if yes:
                record.note(image, None)
            continue
        new = heir and server.check({heir.id: heir.sha256}, read=yes).get(heir.id)
        if new and new.search_only and not theirs.search_only:
            logger.warning(
                "%s: stays, since it holds an original and its successor does not", printable(image)
            )
            continue
        erase = bool(heir and new and is_old and new.found == heir.sha256)
        try:
            if yes:
                server.delete(image, theirs.version, trash=not erase)
                record.note(image, None)
        except Exception as error:
            if not concerns_one_file(error):
                raise
            fail(image, error)
            continue
        count, erased = count + 1, erased + erase
        if not erase:
            fate = "moved to the server's trash" if yes else "would go to the server's trash"
            logger.info("%s: %s", printable(image), "would be erased" if is_old and not yes else fate)
    if count and not yes:
        logger.warning("%d would go: run again with --yes", count)
    if erased:
        logger.info("erased %d under the old key", erased)
    if heirs and yes:
        _name_other_keys(files, server)
    return count


def _states(server: RemoteStore, ids: Sequence[str]) -> Iterator[tuple[str, FileState | None]]:
    for start in range(0, len(ids), MAX_BATCH):
        held = server.check(batch := dict.fromkeys(ids[start : start + MAX_BATCH], ""))
        yield from ((image, held.get(image)) for image in batch)


def _name_other_keys(files: CipherFiles, server: RemoteStore) -> None:
    """After a change of key, says what on the server is still not under the new one."""
    keys = Counter((state.key, files.holds(state.id)) for state in server.files())
    ours = {key for key, is_ours in keys if is_ours}
    manifest = Server(server.connection).manifest()
    left = {
        "files that are not this folder's: pull them into a new folder, and rekey that too": sum(
            count for (key, _), count in keys.items() if key not in ours
        ),
        f"files in its trash: evit trash {server.url} --empty --yes erases them": sum(
            item.key not in ours for item in server.trashed()
        ),
        "sealed index: replace it with push --index --new-index": manifest
        and Outline.read(manifest).key not in ours,
    }
    for what, count in left.items():
        if count:
            logger.warning("warning: under another key, the server still has %d %s", count, what)
