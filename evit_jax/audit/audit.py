"""What each scheme hides and leaks, measured on the user's own photos and told in plain words."""

import logging
import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from evit_base.errors import DataError, EvitError, printable_name
from evit_jax.audit.measures import Collection, Sample, collect
from evit_jax.audit.recognition import (
    COPIES,
    FileDescriptors,
    found_by_lengths,
    found_by_size,
    predict_by_size,
    predict_labels,
    search_alike,
    search_by_size,
    size_anonymity,
)
from evit_jax.audit.unshuffling import unshuffle
from evit_jax.cipher.codec import check_settings
from evit_jax.cipher.labelling import FOLDERS, folder_labels
from evit_jax.cipher.report import Report, counted
from evit_jax.cipher.sources import Source, warn_of_unused
from evit_jax.jpeg.header import DEFAULT_QUALITY, DEFAULT_SCHEME, SCHEMES, SEALED
from input_pipeline.labels import NO_COLUMN, UNSAID, Meanings, read_labels

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_PER_CLASS = ("psnr_db", "npcr_percent", "uaci_percent")

_NAMED = 3


@dataclass(frozen=True)
class Audit:
    """The result of `audit`.

    Attributes:
        figures: Plain data, ready for JSON, with the `verdict`. An attack that had too few photos or
            labels is None.
        examples: The attacks' targets.
        layouts: The outlines drawn after unshuffling the first of `examples`.
        report: The files that were passed over or could not be read.
        best_layouts: The photos that were laid out, each with its outline, the best first.
    """

    figures: dict[str, Any]
    examples: list[Sample]
    layouts: list[np.ndarray]
    report: Report
    best_layouts: Sequence[tuple[Sample, np.ndarray]] = ()


def audit(
    photos: str | Path,
    labels: str | Path = FOLDERS,
    *,
    limit: int = 2000,
    quality: int = DEFAULT_QUALITY,
    steps: int = 300,
    puzzles: int = 20,
    seed: int = 0,
    exclude: Sequence[str] = (),
    meanings: Meanings = UNSAID,
) -> Audit:
    """Encrypts photos in memory under a throw-away key, and measures and attacks the cipher files.

    The attacks on `sealed` files are given each file's size and nothing else.

    Args:
        photos: A plain photo, or a tree of them.
        labels: A label file, or `folders` to take each photo's folder as its label.
        limit: The most photos to take, chosen by `seed`.
        quality: The rendition's JPEG quality.
        steps: How long the attack on the shuffle trains.
        puzzles: How many shuffled photos it lays out in full.
        seed: Fixes the sample, the key and the training.
        exclude: Patterns of files to leave out, as for `encrypt_tree`.
        meanings: What the labels mean, where they can be read in two ways.
    """
    check_settings(DEFAULT_SCHEME, quality)
    for name, value in {"limit": limit, "steps": steps, "puzzles": puzzles, "seed": seed}.items():
        if not (least := 0 if name == "seed" else 1) <= value < 2**31:
            raise EvitError(f"--{name} is {value}: give a number from {least} to {2**31 - 1}")
    source, report = Source.open(photos, globs=exclude), Report()
    names = _listed(source, report)
    label_of = _labels(names, labels, meanings)
    if names:
        logger.info("1/3 Encrypting up to %s in memory", counted(min(limit, len(names)), "photo"))
    # The matrices are small and the photos are shared among threads, so BLAS's own threads only spin.
    with threadpool_limits(1, "blas"):
        collection = collect(photos, source, names, limit, quality, seed, report)
        classes = [label_of[name] for name in collection.names]
        targets, own = collection.samples[: collection.targets], collection.samples[collection.targets :]
        logger.info("2/3 Learning to find known photos and to undo the shuffle, as a server could")
        # Compiling the attack on the shuffle would leave the other cores idle.
        with ThreadPoolExecutor(1) as beside:
            found = {
                scheme: beside.submit(_scheme_figures, collection, scheme, classes) for scheme in SCHEMES
            }
            unshuffled = unshuffle(targets, own, steps, puzzles, seed) if own else None
        schemes = {scheme: each.result() for scheme, each in found.items()}
        schemes[SEALED] = _sealed_figures(collection, classes)
    schemes["shuffled"]["unshuffling"] = unshuffled and unshuffled.figures
    unrelated = np.mean(collection.unrelated, axis=0).tolist() if collection.unrelated else (None, None)
    figures = {
        "format_version": FORMAT_VERSION,
        "photos": len(collection.names),
        "flat_photos": collection.flat,
        "quality": quality,
        "seed": seed,
        "unrelated_photos": dict(zip(("psnr_db", "histogram_overlap"), unrelated, strict=True)),
        "schemes": schemes,
    }
    figures["verdict"] = verdict(figures)
    if not unshuffled:
        return Audit(figures, targets, [], report)
    return Audit(figures, targets, unshuffled.outlines, report, unshuffled.best_layouts)


def _listed(source: Source, report: Report) -> list[str]:
    """The files to read. Thumbnail caches and folders that cannot be read go to `report`."""
    names = []
    for found in source.walk():
        if isinstance(found, str):
            names.append(found)
        else:
            report.add(found)
    warn_of_unused(source.exclusions, report.skipped)
    return sorted(names)


def _labels(names: list[str], source: str | Path, meanings: Meanings) -> dict[str, str]:
    if source == FOLDERS:
        places = {name: (name.rpartition("/")[0], ()) for name in names}
        try:
            table = folder_labels(places, meanings)
        except DataError as error:
            # Folders are only the default, and most of an audit needs no labels.
            if any(folder for folder, _ in places.values()):
                logger.info("no labels are used: %s", error)
            return dict.fromkeys(names, "")
        return dict.fromkeys(names, "") | dict(zip(table.files, table.labels, strict=True))
    table = read_labels(source, NO_COLUMN, meanings)
    rows = table.rows_of(names).tolist()
    if names and max(rows) < 0:
        raise EvitError(f"{source} names none of the photos: give paths like {names[0]!r}")
    return {name: table.labels[row] if row >= 0 else "" for name, row in zip(names, rows, strict=True)}


def _means(rows: Sequence[dict[str, float]], names: Sequence[str]) -> dict[str, float]:
    return {name: float(np.mean([row[name] for row in rows])) for name in names}


def _known_photo(collection: Collection, found: dict[str, float]) -> dict[str, float]:
    files, targets = Counter(collection.digests), collection.digests[: collection.targets]
    chance = sum(files[digest] for digest in targets) / len(targets) / files.total()
    return {**found, "queries": len(targets), "archive": files.total(), "chance": chance}


def _sealed_figures(collection: Collection, classes: list[str]) -> dict[str, Any]:
    sizes = np.array(collection.sealed_bytes)
    original = _means(collection.figures[DEFAULT_SCHEME], ["original_bytes"])
    found = {
        kind: found_by_size(sizes, np.array(copies), collection.digests, collection.targets)
        for kind, copies in collection.copy_bytes.items()
    }
    return {
        **original,
        "cipher_file_bytes": float(sizes.mean()),
        "file_overhead_percent": 100 * (float(sizes.mean()) / original["original_bytes"] - 1),
        "sizes": size_anonymity(sizes),
        "known_photo": _known_photo(collection, found),
        "search": search_by_size(sizes, classes),
        "label_prediction": predict_by_size(sizes, classes),
    }


def _scheme_figures(collection: Collection, scheme: str, classes: list[str]) -> dict[str, Any]:
    rows, archive = collection.figures[scheme], FileDescriptors.join(collection.descriptors[scheme])
    means = _means(rows, list(rows[0]))
    by_class = defaultdict(list)
    for label, row in zip(classes, rows, strict=True):
        if label:
            by_class[label].append(row)
    copies = {kind: FileDescriptors.join(collection.copies[scheme, kind]) for kind in COPIES}
    found = {kind: found_by_lengths(archive, copies[kind], collection.targets) for kind in COPIES}
    return {
        **means,
        "jpeg_overhead_percent": 100 * (means["cipher_jpeg_bytes"] / means["rendition_bytes"] - 1),
        "file_overhead_percent": 100 * (means["cipher_file_bytes"] / means["original_bytes"] - 1),
        "known_photo": _known_photo(collection, found),
        "search": search_alike(archive.descriptors, classes),
        "label_prediction": predict_labels(archive.descriptors, classes),
        "per_class": {
            label: {"photos": len(by_class[label]), **_means(by_class[label], _PER_CLASS)}
            for label in sorted(by_class, key=lambda label: label.zfill(9) if label.isdigit() else label)
        },
    }


def verdict(figures: dict[str, Any]) -> dict[str, Any]:
    """A `summary` of what a server learns, and the `findings` behind it.

    No sentence calls anything safe: a better attack may find more.
    """
    paper, shuffled, sealed = (figures["schemes"][name] for name in ("paper", "shuffled", "sealed"))
    unshuffling, powers = shuffled["unshuffling"], []
    if _finds_photos(shuffled):
        powers.append("pick out a photo that it has a copy of")
    if _tells_kinds(shuffled):
        powers.append("tell what kind of photo a file is")
    if unshuffling and unshuffling["restored"]:
        powers.append("redraw the layout of some")
    if powers:
        able = ", and ".join(filter(None, [", ".join(powers[:-1]), powers[-1]]))
        summary = f"Keyless files do not keep these photos secret. With no key, a server can {able}."
    else:
        summary = (
            "These photos are too few or too alike to measure the attacks, which does not make them safe. "
            "Keyless files let a server find a photo that it has a copy of, and tell which are alike."
        )
    helps = ", which already helps a server here" * (_finds_photos(sealed) or _tells_kinds(sealed))
    summary += f" Sealed files, the default, hide the pictures. Their sizes still show{helps}."
    findings = [
        _known_photos(shuffled),
        _kinds(shuffled),
        *_layouts(unshuffling, figures["flat_photos"], figures["photos"]),
        "Under --scheme paper no block is moved, so anyone can draw a photo's outline: these have a likeness "
        f"of {paper['outline_likeness']:z.2f}, where 1 is the same shapes.",
        _sizes(sealed),
    ]
    return {"summary": summary, "findings": findings}


def verdict_text(said: dict[str, Any], width: int = 100) -> str:
    """A verdict for the terminal, with its summary last, where the eye rests."""

    def fill(text: str, first: str, rest: str) -> str:
        return textwrap.fill(
            text, width, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
        )

    findings = "\n".join(fill(finding, "- ", "  ") for finding in said["findings"])
    return f"{findings}\n\n{fill(said['summary'], 'Verdict: ', '')}"


def _percent(share: float) -> str:
    """A small share keeps its digits, so that a leak never reads as none."""
    return f"{100 * share:.2g}%" if share < 0.1 else f"{share:.0%}"


def _beats(score: float, chance: float) -> bool:
    return score > chance + 1e-9


def _finds_photos(scheme: dict[str, Any]) -> bool:
    known = scheme["known_photo"]
    return _beats(max(known["same"], known["resaved"], known["cropped"]), known["chance"])


def _tells_kinds(scheme: dict[str, Any]) -> bool:
    labels, search = scheme["label_prediction"], scheme["search"]
    return bool(labels) and (
        _beats(labels["accuracy"], labels["chance"]) or _beats(search["same_label"], search["chance"])
    )


def _known_photos(scheme: dict[str, Any]) -> str:
    known = scheme["known_photo"]
    same, resaved, cropped, chance = (
        _percent(known[name]) for name in ("same", "resaved", "cropped", "chance")
    )
    return (
        f"Under --scheme shuffled, a server that has a photo finds its file among {known['archive']:,} in "
        f"{same} of tries: {resaved} from a copy saved again, and {cropped} from a cropped one. "
        f"Guessing gets {chance}."
    )


def _kinds(scheme: dict[str, Any]) -> str:
    if not (labels := scheme["label_prediction"]):
        return (
            "Whether it can tell kinds of photo apart was not measured, for want of subfolders or --labels. "
            "Assume that it can."
        )
    return (
        f"Given examples, it names the label of {_percent(labels['accuracy'])} of the others, where guessing "
        f"gets {_percent(labels['chance'])}. With none, the file that it finds most alike has the same label "
        f"for {_percent(scheme['search']['same_label'])}."
    )


def _layouts(unshuffling: dict[str, Any] | None, flat: int, photos: int) -> list[str]:
    if not unshuffling:
        said = ["Undoing the shuffle was not tried: it needs a second photo to learn from."]
    else:
        restored = [printable_name(name) for name in unshuffling["restored"]]
        names = ", ".join(restored[:_NAMED]) + " and others" * (len(restored) > _NAMED)
        tried = counted(unshuffling["tried"], "photo")
        result = f"nearly restored the layout of {len(restored)} of {tried} tried: {names}"
        best = unshuffling["best_likeness_tried"]
        rough = f"reached a likeness of up to {best:z.2f} for {tried} tried, where 1 is the same shapes"
        said = [f"A brief attempt to undo the shuffle {result if restored else rough}."]
    if flat:
        said.append(
            f"{flat:,} of the {counted(photos, 'photo')} {'has' if flat == 1 else 'have'} large plain areas, "
            "as screenshots and documents do. The shuffle hides those poorly: expect a server to see where "
            "their text and pictures lie."
        )
    return said


def _sizes(sealed: dict[str, Any]) -> str:
    known, labels = sealed["known_photo"], sealed["label_prediction"]
    kinds = f", and names the label of {_percent(labels['accuracy'])}" if labels else ""
    return (
        "Under --scheme sealed, by size alone, a server finds a file that it has in "
        f"{_percent(known['same'])} of tries{kinds}. It also sees when files arrive and are fetched, which "
        "is not measured here."
    )
