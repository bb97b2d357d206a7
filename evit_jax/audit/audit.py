"""What each scheme hides and leaks, measured on the user's own photos and told in plain words.

A seeded sample is encrypted under every scheme, given the paper's measures, and handed to `attacks`. Those
measures compare pictures that are uint8 arrays of one shape.
"""

import hashlib
import io
import itertools
import logging
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

from evit_base.errors import DataError, EvitError, printable_name
from evit_base.workers import Workers
from evit_jax.audit.attacks import (
    Encrypted,
    FileDescriptors,
    Sample,
    describe,
    detail,
    found_by_lengths,
    found_by_size,
    likeness,
    outline,
    own_features,
    predict_by_size,
    predict_labels,
    search_alike,
    search_by_size,
    size_anonymity,
    unshuffle,
)
from evit_jax.cipher.codec import Record, check_settings, mcu_order, padme, seal, seal_original, unscramble
from evit_jax.cipher.keys import OwnerKey
from evit_jax.cipher.labelling import FOLDERS, folder_labels
from evit_jax.cipher.report import DONE, Outcome, Report, attempt, counted, progress
from evit_jax.cipher.sources import Source, warn_of_unused
from evit_jax.jpeg.header import (
    DEFAULT_QUALITY,
    DEFAULT_SCHEME,
    SCHEMES,
    SEALED,
    read_header,
    read_scan,
)
from evit_jax.jpeg.rendition import Rendition, decode, render, resize
from evit_jax.jpeg.walker import read_features
from input_pipeline.labels import NO_COLUMN, UNSAID, Meanings, read_labels
from input_pipeline.records import Features

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_PER_CLASS = ("psnr_db", "npcr_percent", "uaci_percent")

_NAMED = 3

# A mid-grey picture has no VLIs, so its cipher image equals it.
_MAX_PSNR = 100

_PLAIN_DETAIL, _FLAT_SHARE = np.log1p(1.5), 0.25

#: The first photos are the attacks' targets, and the next ones stand for the attacker's own.
MAX_TARGETS, MAX_OWN = 100, 1000
_CHUNK = 64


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


def pixels(jpeg: bytes, mode: str) -> np.ndarray:
    """Decodes to `RGB`, or to the `YCbCr` that the file holds."""
    image = Image.open(io.BytesIO(jpeg))
    image.draft(mode, None)
    return np.asarray(image)


def psnr(first: np.ndarray, second: np.ndarray) -> float:
    """Peak signal-to-noise ratio in decibels, over all channels."""
    error = float(np.square(first.astype(np.float32) - second).mean())
    return min(float(10 * np.log10(255**2 / error)), _MAX_PSNR) if error else _MAX_PSNR


def npcr(first: np.ndarray, second: np.ndarray) -> float:
    """Equation 19: the percentage of values that differ."""
    return 100 * np.count_nonzero(first != second) / first.size


def uaci(first: np.ndarray, second: np.ndarray) -> float:
    """Equation 20: the mean difference, as a percentage of 255."""
    return 100 * float(np.abs(first.astype(np.int16) - second).mean()) / 255


def colour_histograms(picture: np.ndarray) -> np.ndarray:
    """The share of pixels at each of 256 values, for each of three channels."""
    return np.reshape(Image.fromarray(picture).histogram(), (3, 256)) / picture[..., 0].size


def histogram_overlap(first: np.ndarray, second: np.ndarray) -> float:
    """The area that two pictures' colour histograms share, from 0 to 1."""
    return float(np.minimum(colour_histograms(first), colour_histograms(second)).sum(axis=1).mean())


def is_flat(details: np.ndarray) -> bool:
    """Whether much of a picture is of one plain colour or another, as in a screenshot or a document."""
    return bool(np.mean(details < _PLAIN_DETAIL) >= _FLAT_SHARE)


def examine(name: str, photo: bytes, key: OwnerKey, quality: int) -> Sample:
    """Encrypts `photo` as `evit encrypt` does, then again with one pixel changed, and with one key bit."""
    picture = decode(photo)
    small = resize(picture)
    plain, record, touched = render(small, quality), Record.of(photo, name), np.array(small)
    touched[len(touched) // 2, touched.shape[1] // 2] ^= 1
    changed = render(Image.fromarray(touched), quality)
    changed_record = record._replace(digest=hashlib.sha256(touched.data).digest())
    near_key = OwnerKey(bytes([key.secret[0] ^ 1]) + key.secret[1:])
    plain_rgb, plain_ycc = (pixels(plain.jpeg(), mode) for mode in ("RGB", "YCbCr"))
    truth = detail(Image.fromarray(plain_rgb))

    # Nothing that is measured depends on the original's seal but for its length, so an empty one stands in.
    schemes, padded = {}, padme(len(photo))
    for scheme in SCHEMES:
        parts = seal(key, plain, record, b"", scheme)
        header, scan = read_scan(jpeg := parts[0])
        rgb = pixels(jpeg, "RGB")
        other_pixel = pixels(seal(key, changed, changed_record, b"", scheme)[0], "RGB")
        other_key = pixels(seal(near_key, plain, record, b"", scheme)[0], "RGB")
        # `decrypt` would refuse this key, so the seals are passed over.
        wrong_key = near_key.image_key(header._replace(fingerprint=near_key.fingerprint))
        garbled = plain._replace(scan=unscramble(scan, wrong_key, scheme)).jpeg()
        lengths, huffman = read_features(jpeg)
        figures = {
            "psnr_db": psnr(plain_ycc, pixels(jpeg, "YCbCr")),
            "npcr_percent": npcr(rgb, other_pixel),
            "uaci_percent": uaci(rgb, other_pixel),
            "histogram_overlap": histogram_overlap(plain_rgb, rgb),
            "key_npcr_percent": npcr(rgb, other_key),
            "key_uaci_percent": uaci(rgb, other_key),
            "wrong_key_psnr_db": psnr(plain_ycc, pixels(garbled, "YCbCr")),
            "original_bytes": len(photo),
            "rendition_bytes": len(plain.jpeg()),
            "cipher_jpeg_bytes": len(jpeg),
            "cipher_file_bytes": sum(map(len, parts)) + padded,
            "outline_likeness": likeness(outline(lengths, plain.portrait), truth),
        }
        schemes[scheme] = Encrypted(jpeg, lengths, huffman, figures)
    order = mcu_order(key.image_key(read_header(schemes["shuffled"].jpeg)))
    sealed = sum(map(len, seal_original(key, record, b""))) + padded
    return Sample(name, picture, plain, order, schemes, sealed, record.digest, is_flat(truth))


def saved_as_jpeg(picture: Image.Image) -> bytes:
    """A picture saved as an attacker's edited copies are."""
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=70)
    return file.getvalue()


def _saved(picture: Image.Image) -> Image.Image:
    return Image.open(io.BytesIO(saved_as_jpeg(picture))).convert("RGB")


def _cropped(picture: Image.Image) -> Image.Image:
    width, height = picture.size
    box = 0.03 * width, 0.07 * height, 0.93 * width, 0.97 * height
    return _saved(picture.resize((round(1.2 * width), round(1.2 * height)), Image.Resampling.BILINEAR, box))


#: The copies of a photo that an attacker may hold.
COPIES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "same": lambda picture: picture,
    "resaved": _saved,
    "cropped": _cropped,
}


def _copy_of(one: Sample, kind: str) -> tuple[np.ndarray, np.ndarray, int]:
    """The features and the size of an attacker's copy."""
    if kind == "same":
        # Whoever has the very file can seal it, and gets the same size under any key.
        return *own_features(one.plain), one.sealed_bytes
    picture = COPIES[kind](one.picture)
    return *own_features(render(picture, one.plain.quality)), len(saved_as_jpeg(picture))


def _compared(pair: tuple[Rendition, Rendition]) -> tuple[float, float]:
    ycc, rgb = ([pixels(one.jpeg(), mode) for one in pair] for mode in ("YCbCr", "RGB"))
    return psnr(*ycc), histogram_overlap(*rgb)


@dataclass
class Collection:
    """Lists have an entry for each photo, in a seeded order; `samples` and `copies` only for the first.

    Attributes:
        figures: By scheme.
        descriptors: By scheme, in chunks.
        copies: The descriptors of an attacker's copies, by scheme and kind of copy, in chunks.
        unrelated: The PSNR and the histogram overlap of pairs of different plain photos.
        sealed_bytes: The size of the photo's sealed file.
        digests: Equal for files of the very same photo.
        copy_bytes: The sizes of the attacker's copies, by kind of copy.
        flat: How many of the photos have large plain areas.
    """

    names: list[str] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    figures: dict[str, list[dict[str, float]]] = field(default_factory=lambda: defaultdict(list))
    descriptors: dict[str, list[FileDescriptors]] = field(default_factory=lambda: defaultdict(list))
    copies: dict[tuple[str, str], list[FileDescriptors]] = field(default_factory=lambda: defaultdict(list))
    unrelated: list[tuple[float, float]] = field(default_factory=list)
    sealed_bytes: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    copy_bytes: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    flat: int = 0

    @property
    def targets(self) -> int:
        return min(MAX_TARGETS, (len(self.names) + 1) // 2)

    def add(self, chunk: list[Sample]) -> None:
        self.names += [sample.name for sample in chunk]
        self.sealed_bytes += [sample.sealed_bytes for sample in chunk]
        self.digests += [sample.digest for sample in chunk]
        self.flat += sum(sample.flat for sample in chunk)
        for scheme in SCHEMES:
            encrypted = [sample.schemes[scheme] for sample in chunk]
            self.figures[scheme] += [one.figures for one in encrypted]
            features = Features(
                np.stack([e.lengths for e in encrypted]), np.stack([e.huffman for e in encrypted])
            )
            self.descriptors[scheme].append(describe(features, scheme))
        if kept := chunk[: MAX_TARGETS + MAX_OWN - len(self.samples)]:
            self.samples += kept
            self._add_copies(kept)
            self._add_unrelated(kept)

    def _add_copies(self, samples: list[Sample]) -> None:
        for kind in COPIES:
            copies = Workers().map(partial(_copy_of, kind=kind), samples, len(samples))
            lengths, huffman, sizes = zip(*copies, strict=True)
            self.copy_bytes[kind] += sizes
            features = Features(np.stack(lengths), np.stack(huffman))
            for scheme in SCHEMES:
                self.copies[scheme, kind].append(describe(features, scheme))

    def _add_unrelated(self, samples: list[Sample]) -> None:
        plain = [sample.plain for sample in samples]
        pairs = [pair for pair in itertools.pairwise(plain) if pair[0].portrait == pair[1].portrait]
        self.unrelated += Workers().map(_compared, pairs, len(pairs))


def collect(
    photos: str | Path, source: Source, names: list[str], limit: int, quality: int, seed: int, report: Report
) -> Collection:
    """Examines up to `limit` of the files `names`. The key follows from `seed`: it protects nothing."""
    draws = np.random.default_rng(seed)
    key, shuffled = OwnerKey(draws.bytes(32)), [names[index] for index in draws.permutation(len(names))]

    def work(name: str) -> Outcome:
        read = source.read(name)
        if isinstance(read, Outcome):
            return read
        return Outcome(name, DONE, "audited", examine(name, read.data, key, quality))

    def samples() -> Iterator[Sample]:
        total = min(limit, len(names))
        with closing(Workers().map(lambda name: attempt(work, name), shuffled, total)) as outcomes:
            for outcome in progress(outcomes, total, "audit"):
                report.add(outcome)
                if outcome.state == DONE:
                    yield outcome.value

    collection, wanted = Collection(), itertools.islice(samples(), limit)
    while chunk := list(itertools.islice(wanted, _CHUNK)):
        collection.add(chunk)
    if not collection.names:
        raise EvitError(f"{printable_name(str(photos))} holds no photo that can be read: give plain photos")
    return collection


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
