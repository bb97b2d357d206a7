"""Carries a cipher folder's labels.csv over a change of key, under which both ids and labels change."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

from evit_base.atomic import atomic_file
from evit_jax.cipher.class_names import class_names
from evit_jax.cipher.keys import OwnerKey
from evit_jax.cipher.label_file import opaque_label, read_label_rows
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import LABELS
from input_pipeline.labels import Labels
from input_pipeline.tables import write_rows

logger = logging.getLogger(__name__)


def carry_labels(
    old_folder: Path,
    new_folder: Path,
    old_key: OwnerKey,
    new_key: OwnerKey,
    new_ids: Mapping[str, str],
    known: Iterable[str] = (),
) -> bool:
    """Returns whether the old folder has a labels.csv of ours, which the new one's now stands for.

    A label is a keyed hash, so its name must be guessed, from `known` and as `class_names` does. Failing
    that, the old label serves as the name until a later call finds the true one.
    """
    try:
        old = dict(read_label_rows(old_folder))
    except (EvitError, OSError):
        logger.warning(
            "warning: %s is not as evit encrypt wrote it, so it is not carried", old_folder / LABELS
        )
        return False
    if not old:
        return False
    labels = [cells["label"] for cells in old.values()]
    classes = set(labels) - {""}
    names = class_names(old_key, classes, Labels(str(old_folder / LABELS), list(old), labels, {}), known)
    nameless = {label: opaque_label(new_key, label) for label in {*classes, ""}}
    hidden = nameless | {label: opaque_label(new_key, name) for label, name in names.items()}
    rows, unnamed = dict(read_label_rows(new_folder)), set()
    for file, cells in old.items():
        if file in new_ids:
            row, label = rows.setdefault(new_ids[file], cells | {"label": ""}), cells["label"]
            if row["label"] in ("", nameless[label]):
                row["label"] = hidden[label]
                unnamed |= {label} - names.keys() - {""}
    if rows:
        columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
        lines = ([file, *(rows[file].get(column, "") for column in columns)] for file in sorted(rows))
        with atomic_file(new_folder / LABELS) as out:
            write_rows(out, [["file", *columns], *lines])
    if unnamed:
        logger.warning(
            "warning: found no name for %d of %d classes. They stay classes, but evit evaluate --key cannot "
            "name them, and photos labelled later would not join them: run again with --names YOUR_LABELS",
            *(len(unnamed), len(classes)),
        )
    return True
