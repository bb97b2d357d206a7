"""Warns the owner when a cipher folder will show more than its scheme may suggest."""

import logging
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path

from evit_base.text import printable_name
from evit_jax.cipher.encryption import Encryption
from evit_jax.cipher.report import counted
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import LABELS, iter_cipher_ids, label_files
from evit_jax.jpeg.header import SEALED, Header, read_file_header

logger = logging.getLogger(__name__)


def _headers(folder: str) -> Generator[tuple[str, Header], None, None]:
    """Of the files that can be read, by id."""
    with suppress(OSError), closing(iter_cipher_ids(folder, [])) as ids:
        for image_id in ids:
            with suppress(OSError, EvitError), open(Path(folder, image_id), "rb", buffering=0) as file:
                yield image_id, read_file_header(file)


def _is_sealed(path: Path) -> bool:
    with suppress(OSError, EvitError), path.open("rb", buffering=0) as file:
        return read_file_header(file).is_sealed
    return False


def warn_of_leaks(job: Encryption) -> None:
    """Before a run: of its options, and of how they differ from a file that the folder holds already."""
    scheme = job.options.scheme
    if scheme == "paper":
        logger.warning("warning: the paper scheme shows anyone each photo's outlines; use it only to compare")
    if scheme == SEALED and job.options.keep_names:
        logger.warning("warning: --keep-names shows the server each photo's name and folder, sealed or not")
    with closing(_headers(job.out)) as headers:
        held = next((header for image_id, header in headers if not job.unrendered.has(image_id)), None)
    if held and held.fingerprint != job.key.fingerprint:
        logger.warning("warning: %s already holds cipher files made under another key", job.out)
    if held and held.is_sealed and scheme != SEALED:
        logger.warning("warning: %s holds sealed files, and without --scheme sealed these are not", job.out)


def warn_of_unsealed(job: Encryption, *, whole: bool) -> None:
    """After a run that seals: of the labels, the trash and, if it did a `whole` source, keyless files."""
    if job.options.scheme != SEALED:
        return
    for path in label_files(job.out):
        logger.warning(
            "warning: --labels, or a dataset's own, tell whoever gets %s which photos are of one kind, "
            "and their splits: keep it from the server, as evit push does",
            path,
        )
    if trashed := sum(item.id != LABELS and not _is_sealed(item.path) for item in job.trash.items()):
        logger.warning(
            "warning: the trash leaks what is pictured in %s until you run evit trash %s --empty --yes",
            *(counted(trashed, "keyless file"), job.out),
        )
    if whole and (left := [image_id for image_id, header in _headers(job.out) if not header.is_sealed]):
        logger.warning(
            "warning: %s also holds %s, such as %s, from which a server can tell what is pictured",
            *(job.out, counted(len(left), "keyless file"), printable_name(min(left))),
        )
