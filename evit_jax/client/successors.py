"""Which file took the place of which in a change of key, so that a server can be rid of the old ones."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from evit_base.trash import Trash
from evit_jax.client.reconcile import sha256_of
from evit_jax.errors import EvitError
from evit_jax.search.protocol import peek, version_of
from evit_jax.search.record import PUSHED, read_record, write_record

_REKEYED = "rekeyed.json"


class Successor(NamedTuple):
    """The file `id`, with that SHA-256, was verified to hold what an old file held at `old_version`."""

    old_version: str
    id: str
    version: str
    sha256: str


def successors(folder: Path) -> dict[str, Successor]:
    """What `evit rekey` made of each old file, by its old id."""
    path = folder / PUSHED / _REKEYED
    try:
        return {old: Successor(*fields) for old, fields in read_record(path).items()}
    except TypeError:
        raise EvitError(f"{path} is damaged: run evit rekey again, or delete it") from None


def carry_records(
    old_folder: str | Path, new_folder: str | Path, renamed: Mapping[tuple[str, str], tuple[str, str]]
) -> None:
    """Makes a folder under a new key answer for the old one's files on every server.

    Args:
        renamed: From the id and version of each old file to those of the new, which has been verified.
    """
    old, new = Path(old_folder), Path(new_folder)
    digests = {image_id: sha256_of(new / image_id) for image_id, _ in renamed.values()}
    earlier = {(image, heir.old_version): (heir.id, heir.version) for image, heir in successors(old).items()}
    heirs = {first: renamed[second] for first, second in earlier.items() if second in renamed} | dict(renamed)
    fresh = {first[0]: Successor(first[1], *last, digests[last[0]]) for first, last in heirs.items()}
    write_record(new / PUSHED / _REKEYED, successors(new) | fresh)
    # A file that stayed behind, or was lost, is not the new folder's to delete. One that was pruned is.
    pruned = set()
    for item in Trash(old).items():
        with suppress(EvitError, OSError):
            if not os.path.lexists(old / item.id):
                pruned.add((item.id, version_of(peek(item.path))))
    for path in set((old / PUSHED).glob("*.json")) - {old / PUSHED / _REKEYED}:
        ours = dict(pair for pair in read_record(path).items() if pair[0] in fresh or pair in pruned)
        write_record(new / PUSHED / path.name, ours | read_record(new / PUSHED / path.name))
