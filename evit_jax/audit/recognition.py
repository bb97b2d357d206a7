"""Finds a known photo in an archive, and predicts labels, from code lengths alone."""

import io
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float
from PIL import Image

from evit_jax.models.histogram import root_histograms
from input_pipeline.records import Features

Descriptors = Float[np.ndarray, "photos width"]

_TRAINING_SHARE = 0.7


def _saved(picture: Image.Image) -> Image.Image:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=70)
    return Image.open(file).convert("RGB")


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


def describe(features: Features, scheme: str) -> Descriptors:
    """Histograms of the lengths, the Huffman counts and, where blocks are in place, the outline."""
    parts = [root_histograms(features.lengths), np.sqrt(features.huffman)]
    if scheme == "paper":
        parts.append(features.lengths[:, :, 1:64].sum(axis=2))
    return np.concatenate(parts, axis=1, dtype=np.float32)


def _discounting(noise: Descriptors, signal: Descriptors) -> Float[np.ndarray, "width width"]:
    """A map after which `noise` is about equally large in every direction, so distances ignore it best.

    The fewer samples there are, the more it leans on the plain spread of `signal`.
    """
    spread = signal.std(axis=0, dtype=np.float64) + 0.02
    scaled = noise / spread
    covariance = scaled.T @ scaled / len(scaled)
    trust = len(scaled) / (len(scaled) + scaled.shape[1] / 2)
    floor = (1 - trust) * np.trace(covariance) / len(covariance) + 1e-6
    variances, axes = np.linalg.eigh(trust * covariance)
    return (axes / np.sqrt(np.maximum(variances, 0) + floor) / spread[:, None]).astype(np.float32)


def _nearest(queries: Descriptors, gallery: Descriptors) -> np.ndarray:
    centre = gallery.mean(axis=0)
    queries, gallery = (np.asarray(points - centre, np.float64) for points in (queries, gallery))
    return ((gallery**2).sum(axis=1)[None] - 2 * queries @ gallery.T).argmin(axis=1)


def found_first(archive: Descriptors, copies: Descriptors, targets: int) -> float:
    """The share of the first `targets` copies whose nearest cipher file is their own photo's.

    Copy `n` is of the archive's photo `n`. The copies after the targets are the attacker's own, from
    which it learns how copying changes a descriptor.
    """
    changes = copies[targets:] - archive[targets : len(copies)]
    queries, gallery = copies[:targets], archive
    if changes.any():
        shift = changes.mean(axis=0)
        mapping = _discounting(changes - shift, archive)
        queries, gallery = (queries - shift) @ mapping, archive @ mapping
    # Finding a second file of the very same picture is finding the photo.
    return float((archive[_nearest(queries, gallery)] == archive[:targets]).all(axis=1).mean())


def predict_labels(archive: Descriptors, labels: Sequence[str]) -> dict[str, float] | None:
    """Fits a linear discriminant to 70% of each class and tests it on the rest. None without two classes."""
    known = np.array(labels, str)
    members = [np.flatnonzero(known == label) for label in np.unique(known[known != ""])]
    members = [rows for rows in members if len(rows) > 1]
    if len(members) < 2:
        return None
    training, tests = zip(
        *(np.split(rows, [int(_TRAINING_SHARE * len(rows))]) for rows in members), strict=True
    )
    centres = np.stack([archive[rows].mean(axis=0) for rows in training])
    noise = np.concatenate([archive[rows] - centre for rows, centre in zip(training, centres, strict=True)])
    mapping = _discounting(noise, archive)
    truth = np.repeat(np.arange(len(tests)), [len(rows) for rows in tests])
    guesses = _nearest(archive[np.concatenate(tests)] @ mapping, centres @ mapping)
    return {
        "accuracy": float((guesses == truth).mean()),
        "chance": float(np.bincount(truth).max() / len(truth)),
        "classes": len(members),
        "trained_on": len(noise),
        "tested_on": len(truth),
    }
