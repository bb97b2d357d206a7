"""Reads a seeded sample of a folder of photos, and keeps of each what the attacks need."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from evit_base.text import printable_name
from evit_base.workers import Workers
from evit_jax.audit import measures
from evit_jax.audit.recognition import COPIES, Described, as_file, describe
from evit_jax.audit.specimens import Specimen, examine
from evit_jax.cipher.keys import OwnerKey
from evit_jax.cipher.report import DONE, Outcome, Report, attempt, progress
from evit_jax.cipher.sources import Source
from evit_jax.errors import EvitError
from evit_jax.jpeg.header import SCHEMES
from evit_jax.jpeg.rendition import Rendition, render
from evit_jax.jpeg.walker import Scan
from input_pipeline.records import Features

#: The first photos are the attacks' targets, and the next ones stand for the attacker's own.
MAX_TARGETS, MAX_OWN = 100, 1000
_CHUNK = 64


def own_features(rendition: Rendition) -> tuple[np.ndarray, np.ndarray]:
    """What an attacker gets by encrypting a picture with its blocks in place: no key changes a length."""
    return Scan.unstuff(rendition.scan).measure()[:2]


def _copy_of(one: Specimen, kind: str) -> tuple[np.ndarray, np.ndarray, int]:
    """The features and the size of an attacker's copy."""
    if kind == "same":
        # Whoever has the very file can seal it, and gets the same size under any key.
        return *own_features(one.plain), one.sealed_bytes
    picture = COPIES[kind](one.picture)
    return *own_features(render(picture, one.plain.quality)), len(as_file(picture))


def _compared(pair: tuple[Rendition, Rendition]) -> tuple[float, float]:
    ycc, rgb = ([measures.pixels(one.jpeg(), mode) for one in pair] for mode in ("YCbCr", "RGB"))
    return measures.psnr(*ycc), measures.histogram_overlap(*rgb)


@dataclass
class Collection:
    """Lists have an entry for each photo, in a seeded order; `specimens` and `copies` only for the first.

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
    specimens: list[Specimen] = field(default_factory=list)
    figures: dict[str, list[dict[str, float]]] = field(default_factory=lambda: defaultdict(list))
    descriptors: dict[str, list[Described]] = field(default_factory=lambda: defaultdict(list))
    copies: dict[tuple[str, str], list[Described]] = field(default_factory=lambda: defaultdict(list))
    unrelated: list[tuple[float, float]] = field(default_factory=list)
    sealed_bytes: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    copy_bytes: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    flat: int = 0

    @property
    def targets(self) -> int:
        return min(MAX_TARGETS, (len(self.names) + 1) // 2)

    def add(self, chunk: list[Specimen]) -> None:
        self.names += [specimen.name for specimen in chunk]
        self.sealed_bytes += [specimen.sealed_bytes for specimen in chunk]
        self.digests += [specimen.digest for specimen in chunk]
        self.flat += sum(specimen.flat for specimen in chunk)
        for scheme in SCHEMES:
            encrypted = [specimen.schemes[scheme] for specimen in chunk]
            self.figures[scheme] += [one.figures for one in encrypted]
            features = Features(
                np.stack([e.lengths for e in encrypted]), np.stack([e.huffman for e in encrypted])
            )
            self.descriptors[scheme].append(describe(features, scheme))
        if kept := chunk[: MAX_TARGETS + MAX_OWN - len(self.specimens)]:
            self.specimens += kept
            self._add_copies(kept)
            self._add_unrelated(kept)

    def _add_copies(self, specimens: list[Specimen]) -> None:
        for kind in COPIES:
            copies = Workers().map(partial(_copy_of, kind=kind), specimens, len(specimens))
            lengths, huffman, sizes = zip(*copies, strict=True)
            self.copy_bytes[kind] += sizes
            features = Features(np.stack(lengths), np.stack(huffman))
            for scheme in SCHEMES:
                self.copies[scheme, kind].append(describe(features, scheme))

    def _add_unrelated(self, specimens: list[Specimen]) -> None:
        plain = [specimen.plain for specimen in specimens]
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
        return Outcome(name, DONE, "audited", examine(name, read[0], key, quality))

    def specimens() -> Iterator[Specimen]:
        total = min(limit, len(names))
        with closing(Workers().map(lambda name: attempt(work, name), shuffled, total)) as outcomes:
            for outcome in progress(outcomes, total, "audit"):
                report.add(outcome)
                if outcome.state == DONE:
                    yield outcome.value

    collection, wanted = Collection(), itertools.islice(specimens(), limit)
    while chunk := list(itertools.islice(wanted, _CHUNK)):
        collection.add(chunk)
    if not collection.names:
        raise EvitError(f"{printable_name(str(photos))} holds no photo that can be read: give plain photos")
    return collection
