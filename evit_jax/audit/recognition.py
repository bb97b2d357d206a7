"""Finds a known photo or photos that are alike, and predicts labels: from code lengths, or from sizes alone.

Padding gives many sealed files one size. An attack cannot tell those apart, and is scored as if it drew lots.
"""

import io
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8
from PIL import Image
from scipy.linalg.lapack import dtrtri

from evit_base.workers import Workers
from evit_jax.models.histogram import BINS
from input_pipeline.records import HUFFMAN, LENGTHS, Features

_TRAINING_SHARE = 0.7
_MAX_QUERIES = 1000

Descriptors = Float[np.ndarray, "photos width"]

_SHORTLIST = 60
_COARSE = np.r_[0:15, 64:67, 96:99]

Sizes = Int[np.ndarray, " photos"]

# Widths of the smoothing kernel in log size: from less than a step of the padding, to a factor of four.
_WIDTHS = np.geomspace(0.001, 1.4, 16)


def accuracy_with_ties(
    costs: Float[np.ndarray, "tries choices"], right: Bool[np.ndarray, "tries choices"]
) -> float:
    """The share of tries whose cheapest choice is right. A tie counts for the odds of drawing a right one."""
    cheapest = costs == costs.min(axis=1, keepdims=True)
    return float(((cheapest & right).sum(axis=1) / cheapest.sum(axis=1)).mean())


def _classes(labels: Sequence[str]) -> list[np.ndarray]:
    """The rows of each class of two photos or more; nothing, unless there are two such classes."""
    known = np.array(labels, str)
    members = [np.flatnonzero(known == label) for label in np.unique(known[known != ""])]
    members = [rows for rows in members if len(rows) > 1]
    return members if len(members) > 1 else []


def split_classes(labels: Sequence[str]) -> tuple[list[np.ndarray], list[np.ndarray]] | None:
    """The first 70% of each class's rows to train on, and the rest to test on. None without two classes."""
    parts = [np.split(rows, [int(_TRAINING_SHARE * len(rows))]) for rows in _classes(labels)]
    return ([part[0] for part in parts], [part[1] for part in parts]) if parts else None


def label_figures(accuracy: float, training: list[np.ndarray], tests: list[np.ndarray]) -> dict[str, float]:
    """A classifier's accuracy, beside that of always naming the commonest class."""
    tested = [len(rows) for rows in tests]
    return {
        "accuracy": accuracy,
        "chance": max(tested) / sum(tested),
        "classes": len(tests),
        "trained_on": sum(map(len, training)),
        "tested_on": sum(tested),
    }


def search_figures(
    labels: Sequence[str], distances: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> dict[str, float] | None:
    """How often the nearest other file has a file's label. None without two classes.

    `distances` takes the rows of the queries and of the gallery, and gives a matrix.
    """
    if not (classes := _classes(labels)):
        return None
    gallery = np.sort(np.concatenate(classes))
    queries, (_, label) = gallery[:_MAX_QUERIES], np.unique(labels, return_inverse=True)
    others = queries[:, None] != gallery
    right = others & (label[queries, None] == label[gallery])
    return {
        "same_label": accuracy_with_ties(np.where(others, distances(queries, gallery), np.inf), right),
        "chance": float(right.sum() / others.sum()),
        "queries": len(queries),
        "archive": len(gallery),
    }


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


class FileDescriptors(NamedTuple):
    """What the attacks keep of some cipher files: a descriptor, and each block's lowest frequencies."""

    descriptors: Descriptors
    blocks: UInt8[np.ndarray, "photos blocks coarse"]

    @classmethod
    def join(cls, parts: Sequence["FileDescriptors"]) -> "FileDescriptors":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def _root_histograms(lengths: UInt8[np.ndarray, "photos blocks 128"]) -> Descriptors:
    """The histogram model's descriptor, counted: for few photos, far quicker than its compiled program."""
    columns = np.arange(LENGTHS)
    cells = (np.minimum(photo, BINS - 1).astype(np.intp) * LENGTHS + columns for photo in lengths)
    counts = np.stack([np.bincount(each.ravel(), minlength=BINS * LENGTHS) for each in cells])
    return np.sqrt(counts / lengths.shape[1])


def describe(features: Features, scheme: str) -> FileDescriptors:
    """Histograms of the lengths, the Huffman counts and, where blocks are in place, the outline."""
    parts = [_root_histograms(features.lengths), np.sqrt(features.huffman)]
    if scheme == "paper":
        parts.append(features.lengths[:, :, 1:64].sum(axis=2))
    # Saving a photo again changes the smallest coefficients most.
    blocks = np.maximum(features.lengths[:, :, _COARSE], 2, order="C")
    return FileDescriptors(np.concatenate(parts, axis=1, dtype=np.float32), blocks)


def _deviations(signal: Descriptors) -> Float[np.ndarray, " width"]:
    return signal.std(axis=0, dtype=np.float64) + 0.02


def _whitening(noise: Descriptors, signal: Descriptors) -> Float[np.ndarray, "width width"]:
    """A linear map that whitens `noise`, so that distances are affected by it least.

    The fewer samples there are, the more the covariance is shrunk towards the variances of `signal`.
    """
    spread = _deviations(signal)
    scaled = noise / spread
    covariance = scaled.T @ scaled / len(scaled)
    trust = len(scaled) / (len(scaled) + scaled.shape[1] / 2)
    floor = (1 - trust) * np.trace(covariance) / len(covariance) + 1e-6
    factor = np.linalg.cholesky(trust * covariance + floor * np.eye(len(covariance)))
    return (dtrtri(factor, lower=True)[0].T / spread[:, None]).astype(np.float32)


def _distances(queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
    """Squared, between every pair."""
    centre = gallery.mean(axis=0, dtype=np.float32)
    queries, gallery = queries - centre, gallery - centre
    return np.maximum(
        (queries**2).sum(axis=1)[:, None] + (gallery**2).sum(axis=1) - 2 * queries @ gallery.T, 0
    )


def _chamfer_distances(blocks: np.ndarray, candidates: np.ndarray) -> Float[np.ndarray, " candidates"]:
    """How far each block of a photo and of a candidate is from the other's nearest block, in any order."""
    first, others = blocks.astype(np.float32), candidates.astype(np.float32)
    # With the squared norms as columns, one product gives the blocks' distances, and exactly.
    first = np.column_stack([-2 * first, (first**2).sum(axis=1), np.ones(len(first), np.float32)])
    norms = np.einsum("cbi,cbi->cb", others, others)
    between = np.empty((len(first), others.shape[1]), np.float32)
    nearest = np.empty((2, *norms.shape), np.int32)
    for number, other in enumerate(np.dstack([others, np.ones_like(norms), norms])):
        # Floats that are not negative are in the order of their bits, which are quicker to compare.
        bits = np.matmul(first, other.T, out=between).view(np.int32)
        nearest[:, number] = bits.min(axis=0), bits.min(axis=1)
    return nearest.view(np.float32).mean(axis=2).sum(axis=0)


def found_by_lengths(archive: FileDescriptors, copies: FileDescriptors, targets: int) -> float:
    """The share of the first `targets` copies for which their own photo's cipher file is ranked first.

    Copy `n` is of the archive's photo `n`. The copies after the targets are the attacker's own, from
    which it learns how copying changes a descriptor. The nearest files are then compared block by block.
    """
    queries, gallery = copies.descriptors[:targets], archive.descriptors
    changes = copies.descriptors[targets:] - gallery[targets : len(copies.descriptors)]
    if edited := changes.any():
        shift = changes.mean(axis=0)
        mapping = _whitening(changes - shift, gallery)
        queries, gallery = (queries - shift) @ mapping, gallery @ mapping
    distances = _distances(queries, gallery)

    def is_found(target: int) -> bool:
        shortlist = np.argsort(distances[target])[: _SHORTLIST if edited else 2]
        mismatches = _chamfer_distances(copies.blocks[target], archive.blocks[shortlist])
        best = shortlist[np.argmin(distances[target, shortlist] * mismatches**2)]
        # Finding a second file of the very same picture is finding the photo.
        return np.array_equal(archive.descriptors[best], archive.descriptors[target])

    return sum(Workers().map(is_found, range(targets), targets)) / targets


def _without_outlines(archive: Descriptors) -> Descriptors:
    """Outlines vary too much within a class to help in telling classes apart."""
    return archive[:, : BINS * LENGTHS + HUFFMAN]


def search_alike(archive: Descriptors, labels: Sequence[str]) -> dict[str, float] | None:
    """How often the nearest file has the same label, with no training. None without two classes."""
    archive = _without_outlines(archive)
    archive = archive / _deviations(archive).astype(np.float32)
    return search_figures(labels, lambda queries, gallery: _distances(archive[queries], archive[gallery]))


def predict_labels(archive: Descriptors, labels: Sequence[str]) -> dict[str, float] | None:
    """Fits a linear discriminant to 70% of each class and tests it on the rest. None without two classes."""
    if not (split := split_classes(labels)):
        return None
    archive, (training, tests) = _without_outlines(archive), split
    centres = np.stack([archive[rows].mean(axis=0) for rows in training])
    noise = np.concatenate([archive[rows] - centre for rows, centre in zip(training, centres, strict=True)])
    mapping = _whitening(noise, archive)
    truth = np.repeat(np.arange(len(tests)), [len(rows) for rows in tests])
    guesses = _distances(archive[np.concatenate(tests)] @ mapping, centres @ mapping).argmin(axis=1)
    return label_figures(float((guesses == truth).mean()), training, tests)


def size_anonymity(sizes: Sizes) -> dict[str, float]:
    """How many files share a size. `bits` is the entropy of a file's size."""
    _, which, counts = np.unique(sizes, return_inverse=True, return_counts=True)
    return {
        "distinct": len(counts),
        "median_sharing": float(np.median(counts[which])),
        "alone": float(np.mean(counts[which] == 1)),
        "bits": float(np.log2(len(sizes) / counts[which]).mean()),
    }


def found_by_size(sizes: Sizes, copies: Sizes, photos: Sequence[bytes], targets: int) -> float:
    """The share of the first `targets` copies for which their own photo's file has the likeliest size.

    Copy `n` is of photo `n`. The copies after the targets are the attacker's own, from which it learns
    how a copy's size tells its photo's. Equal values in `photos` mark files of the very same photo.
    """
    archive, guesses = np.log(sizes), np.log(copies[:targets])
    given, wanted = np.log(copies[targets:]), archive[targets : len(copies)]
    if len(given):
        slope = np.polyfit(given, wanted, 1)[0] if np.ptp(given) else 1
        guesses = wanted.mean() + slope * (guesses - given.mean())
    _, photo = np.unique(photos, return_inverse=True)
    return accuracy_with_ties(np.abs(guesses[:, None] - archive), photo[:targets, None] == photo)


def search_by_size(sizes: Sizes, labels: Sequence[str]) -> dict[str, float] | None:
    """How often the file nearest in size has the same label. None without two classes."""
    logs = np.log(sizes)
    return search_figures(labels, lambda queries, gallery: np.abs(logs[queries, None] - logs[gallery]))


def predict_by_size(sizes: Sizes, labels: Sequence[str]) -> dict[str, float] | None:
    """Predicts labels by a vote of the training files of about the same size. None without two classes.

    "About" is the width that does best on the training files, each left out of its own vote.
    """
    if not (split := split_classes(labels)):
        return None
    training, tests = split
    logs, which = np.unique(np.log(sizes), return_inverse=True)
    counts = np.stack([np.bincount(which[rows], minlength=len(logs)) for rows in training], axis=1)

    def votes(width: float, voters: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Each file's votes for each class, and its true class."""
        # Heavy tails leave no size without a vote.
        kernel = 1 / (1 + ((logs[:, None] - logs) / width) ** 2) ** 2
        truth = np.repeat(np.eye(len(voters), dtype=bool), [len(rows) for rows in voters], axis=0)
        return (kernel @ counts)[which[np.concatenate(voters)]], truth

    def left_out(width: float) -> float:
        cast, truth = votes(width, training)
        return accuracy_with_ties(np.round(truth - cast, 12), truth)

    cast, truth = votes(max(_WIDTHS, key=left_out), tests)
    return label_figures(accuracy_with_ties(-cast, truth), training, tests)
