"""What the baseline's padding, colour range and three shuffles do to the histogram's scores on Corel10K.

    python -m benchmarks.baseline_steps COREL

Each photo is decoded once, and only its histograms are kept. The whitening is fitted to training rows.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from PIL import Image
from tqdm import tqdm

from benchmarks import corel
from evit_jax.baseline import extract
from evit_jax.evaluation.metrics import retrieval_scores
from evit_jax.jpeg.rendition import decode, render, resize
from evit_jax.jpeg.walker import Scan
from evit_jax.models.fitting import fit_whitening, whiten
from evit_jax.models.histogram import HistogramConfig, root_histogram

FULL = extract.STUDIO / np.array([219_000, 224_000, 224_000])[:, None]


def full_planes(pixels: np.ndarray) -> np.ndarray:
    """JPEG's own YCbCr, from 0 to 255."""
    planes = np.rint(np.tensordot(FULL, pixels.astype(np.float64), (1, 2)))
    return np.minimum(planes + np.array([0, 128, 128])[:, None, None], 255)


def variants(image: Image.Image) -> dict[str, np.ndarray]:
    """One photo's length sequences, made in each way."""
    resized, padded = np.asarray(resize(image)), extract.padded(image)
    plain = extract.coefficients(full_planes(resized))
    blocks = {
        "none of the three": plain,
        "padding": extract.coefficients(full_planes(padded)),
        "studio range": extract.coefficients(extract.studio_planes(resized)),
        "three shuffles": extract.shuffled(plain, 0),
        "all three": extract.shuffled(extract.coefficients(extract.studio_planes(padded)), 0),
    }
    ours = {"our cipher": Scan.unstuff(render(image, 100).scan).measure()[0]}
    return ours | {name: extract.length_sequence(extract.code_sizes(each)) for name, each in blocks.items()}


def scores(histograms: np.ndarray, labels: np.ndarray, splits: np.ndarray) -> str:
    config, test = HistogramConfig(), splits == "test"
    whitening = fit_whitening(histograms[splits == "train"], config.width, config.power)
    found = retrieval_scores(whiten(whitening, histograms[test]), labels[test])
    return f"{found['map_at_100_hits']:.3f} / {found['map_at_100']:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corel", type=Path)
    folder = parser.parse_args().corel
    rows, describe, found, unfit = corel.rows(folder), jax.jit(root_histogram), [], 0
    for row in tqdm(rows, disable=None):
        image = decode((folder / "images" / row["file"]).read_bytes())
        lengths = variants(image)
        found.append(np.array(describe(np.stack(list(lengths.values())))))
        unfit += not extract.fills_the_blocks(image)
    labels, *splits = (np.array([row[name] for row in rows]) for name in ("label", "split_a", "split_b"))
    print(f"{unfit} of {len(rows)} photos do not pad to 384 blocks, and are resized in every row")
    print("features", "a: hits / strict", "b: hits / strict", sep=" | ")
    for index, name in enumerate(lengths):
        histograms = np.stack([each[index] for each in found])
        print(name, *(scores(histograms, labels, split) for split in splits), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
