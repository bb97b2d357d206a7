"""Makes features of other kinds than ours: the baseline's from plain photos, and pixels from cipher files."""

import hashlib
import io
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int, UInt8
from PIL import Image
from tqdm import tqdm

from evit_base.errors import EvitError
from evit_base.workers import Workers
from evit_jax.cipher.report import DONE, Outcome, Report, attempt, progress
from evit_jax.cipher.sources import Source
from evit_jax.features.extract import Extracted, make_plan
from evit_jax.jpeg.formats import is_named_as_picture
from evit_jax.jpeg.header import AC_SYMBOLS, DC_SYMBOLS, read_cipher_jpeg, read_scan
from evit_jax.jpeg.rendition import decode, resize
from input_pipeline.labels import LabelFile, read_labels
from input_pipeline.records import BLOCKS, HUFFMAN, Catalogue, Features, Tags
from input_pipeline.shards import Chunk, Shard
from input_pipeline.store import check_npz_target, write_chunks
from input_pipeline.tables import id_column

AS_THEY_ARE, RESIZED = "taken at their own size", "resized to 384 blocks"


# ITU-R BT.601: Y - 16, Cb - 128 and Cr - 128, in thousandths, for each of R, G and B at its brightest.
STUDIO = np.array([[65481, 128553, 24966], [-37797, -74203, 112000], [112000, -93786, -18214]], np.float64)
# The baseline keeps an AC symbol's row in an int8, so it never counts those from this one on.
COUNTED_AC_ROWS = 128

_ZIGZAG = sorted(range(64), key=lambda n: (n // 8 + n % 8, n // 8 if (n // 8 + n % 8) % 2 else n % 8))
_COSINES = np.cos(np.outer(range(8), range(1, 16, 2)) * np.pi / 16) * np.sqrt([1 / 8, *[1 / 4] * 7])[:, None]
_DCT = np.kron(_COSINES, _COSINES)[_ZIGZAG].T
# Some coefficients are multiples of 1/8, and rounding error sends half of the baseline's ties each way.
# Taking the ways in turn does the same, and alike on every machine.
_TIE_BREAK = 1e-9 * (-1.0) ** np.arange(BLOCKS)[:, None]

Coefficients = Int[np.ndarray, "3 384 64"]

logger = logging.getLogger(__name__)

CHUNK = 256


def extract_features(
    photos: str | Path,
    out: str | Path,
    labels: LabelFile | None = None,
    split_column: str | None = None,
    seed: int = 0,
    jobs: int | None = None,
    *,
    exclude: Iterable[str] = (),
) -> Report:
    """Writes an `.npz` tagged as the baseline's. A photo that cannot be read is named, and left out.

    Args:
        photos: A photo, or a tree of them. Ids are the paths inside it, and rows are in their order.
        out: The file to write.
        labels: A label file, whose `file` column holds ids, with or without their extensions.
        split_column: Its column of train, validation and test.
        seed: With a photo's pixels, it decides the order of that photo's blocks.
        jobs: Photos to work on at once; by default, one for each core.
        exclude: Patterns to leave out, besides thumbnail caches, as `evit encrypt --exclude` takes them.
    """
    source, workers, report = Source.open(photos, globs=exclude), Workers(jobs), Report()
    check_npz_target(out)
    names = sorted(_candidates(source, report))
    if not names:
        raise EvitError(f"{photos} holds no plain photo: give photos, and not their cipher files")
    columns = label_columns(names, labels, split_column)

    def images() -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        work = partial(attempt, partial(_extract, source, seed))
        with closing(workers.map(work, names, len(names))) as outcomes:
            for row, outcome in enumerate(progress(outcomes, len(names), "extracting")):
                report.add(outcome)
                if outcome.state == DONE:
                    yield row, outcome.value.lengths[0], outcome.value.huffman[0]
        if not report.done:
            raise EvitError(f"no plain photo in {photos} could be read: give photos that a viewer opens")

    write_store(out, names, images(), Tags("baseline"), *columns)
    return report


def _candidates(source: Source, report: Report) -> Iterator[str]:
    """The files that are meant as pictures, by name or by content. `report` gets the others."""

    def judge(name: str) -> Outcome:
        named = is_named_as_picture(name) and "/._" not in f"/{name}"
        found = None if named else source.read(name)
        return found if isinstance(found, Outcome) else Outcome(name, DONE, "")

    for found in source.walk():
        outcome = found if isinstance(found, Outcome) else attempt(judge, found)
        if outcome.state == DONE:
            yield outcome.name
        else:
            report.add(outcome)


def _extract(source: Source, seed: int, name: str) -> Outcome:
    if isinstance(found := source.read(name), Outcome):
        return found
    image = decode(found.data)
    note = AS_THEY_ARE if fills_the_blocks(image) else RESIZED
    return Outcome(name, DONE, note, baseline_features(image, seed))


# The baseline's cipher and extractor, step by step. Its cipher keeps the length of every code, so nothing
# here is encrypted.


def fills_the_blocks(image: Image.Image) -> bool:
    """Whether padding alone gives the 384 blocks that the baseline's encoder takes."""
    return -(-image.width // 8) * -(-image.height // 8) == BLOCKS


def padded(image: Image.Image) -> UInt8[np.ndarray, "height width 3"]:
    """Repeats the last row and column up to whole blocks. A picture of another size has to be resized."""
    pixels = np.asarray(image if fills_the_blocks(image) else resize(image))
    return np.pad(pixels, ((0, -pixels.shape[0] % 8), (0, -pixels.shape[1] % 8), (0, 0)), "edge")


def studio_planes(pixels: UInt8[np.ndarray, "height width 3"]) -> Float[np.ndarray, "3 height width"]:
    """Y from 16 to 235, and Cb and Cr from 16 to 240, in whole numbers."""
    planes = np.rint(np.tensordot(STUDIO, pixels.astype(np.float64), (1, 2)) / 255_000)
    return planes + np.array([16, 128, 128])[:, None, None]


def coefficients(planes: Float[np.ndarray, "3 height width"]) -> Coefficients:
    """Each block's DCT in zig-zag order, with quantisers of 1."""
    blocks = planes.reshape(3, -1, 8, planes.shape[2] // 8, 8).swapaxes(2, 3).reshape(3, BLOCKS, 64)
    return np.rint((blocks - 128) @ _DCT + _TIE_BREAK).astype(np.int16)


def shuffled(blocks: Coefficients, seed: int) -> Coefficients:
    """Y, Cb and Cr each in an order of its own. The picture and `seed` stand in for the baseline's keys."""
    stream = hashlib.shake_128(b"%d " % seed + blocks[:, :, 0].astype("<i2").tobytes())
    draws = np.frombuffer(stream.digest(3 * BLOCKS * 8), "<u8").reshape(3, BLOCKS)
    return blocks[np.arange(3)[:, None], draws.argsort(axis=1, kind="stable")]


def code_sizes(blocks: Coefficients) -> UInt8[np.ndarray, "3 384 64"]:
    """The bits of each coefficient. For DC, those of its step from the block before."""
    coded = blocks.astype(np.float32)
    coded[:, 1:, 0] -= blocks[:, :-1, 0]
    return np.frexp(coded)[1].astype(np.uint8)


def length_sequence(sizes: UInt8[np.ndarray, "3 384 64"]) -> UInt8[np.ndarray, "384 128"]:
    """All of Y, and the first halves of Cb and Cr."""
    return np.concatenate([sizes[0], sizes[1, :, :32], sizes[2, :, :32]], axis=1)


def huffman_counts(sizes: UInt8[np.ndarray, "384 64"]) -> Int[np.ndarray, " 174"]:
    """How often one component uses each DC and AC symbol, as the baseline codes and counts them."""
    blocks, places = np.nonzero(sizes[:, 1:])
    runs = np.where(np.diff(blocks, prepend=-1) > 0, places, np.diff(places, prepend=0) - 1)
    # Its symbol for a long run stands for fifteen zeros, where JPEG's stands for sixteen.
    runs = np.where(runs > 15, (runs - 1) % 15 + 1, runs)
    ac = np.bincount(10 * runs + sizes[blocks, places + 1] - 1, minlength=len(AC_SYMBOLS))
    ac[COUNTED_AC_ROWS:] = 0
    return np.concatenate([np.bincount(sizes[:, 0], minlength=len(DC_SYMBOLS)), ac])


def baseline_features(image: Image.Image, seed: int = 0) -> Features:
    """A batch of one, from an RGB picture."""
    sizes = code_sizes(shuffled(coefficients(studio_planes(padded(image))), seed))
    huffman = np.concatenate([huffman_counts(component) for component in sizes], dtype=np.int32)
    return Features(length_sequence(sizes)[None], huffman[None])


def is_counted_otherwise(huffman: Int[np.ndarray, "images 522"]) -> bool:
    """Whether any image has a count that the baseline always leaves at zero."""
    return bool(huffman.reshape(len(huffman), 3, -1)[:, :, len(DC_SYMBOLS) + COUNTED_AC_ROWS :].any())


# Cipher pixels in place of features: the end-to-end input of the paper's Table 7.


def pixel_blocks(jpeg: bytes) -> UInt8[np.ndarray, "384 128"]:
    """What a viewer shows, block by block: 64 values of Y, then every other column of Cb and of Cr.

    That is the shape of a length sequence, which also keeps half of each chroma block.
    """
    read_scan(jpeg)
    with Image.open(io.BytesIO(jpeg)) as image:
        image.draft("YCbCr", None)
        pixels = np.asarray(image)
    blocks = pixels.reshape(len(pixels) // 8, 8, -1, 8, 3).transpose(4, 0, 2, 1, 3).reshape(3, BLOCKS, 64)
    return np.concatenate([blocks[0], blocks[1, :, ::2], blocks[2, :, ::2]], axis=1)


def extract_pixels(
    cipher: str | Path, out: str | Path, labels: LabelFile | None = None, split_column: str | None = None
) -> Extracted:
    """Writes a features `.npz` whose `lengths` are `pixel_blocks`, and whose Huffman counts are zero.

    A file or folder that cannot be read is named and left out. Sealed files are counted and passed over.
    """
    check_npz_target(out)
    plan, done = make_plan(cipher, labels, split_column), Extracted()

    def images() -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        for row, photo in enumerate(tqdm(plan.photos, disable=None)):
            try:
                found = pixel_blocks(read_cipher_jpeg(plan.files.path(photo)))
            except (EvitError, OSError) as error:
                done.leave_out(photo, error)
            else:
                done.photos += 1
                yield row, found, np.zeros(HUFFMAN, np.int32)
        done.report(plan.files)
        if not done.photos:
            raise EvitError(f"nothing in {cipher} could be read: give a folder that evit encrypt wrote")

    write_store(out, plan.photos, images(), Tags("pixels"), plan.labels, plan.splits)
    return done


# Writing the `.npz`.


def label_columns(
    ids: Sequence[str], labels: LabelFile | None, split_column: str | None
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The label and the split of each id. The CSV may add an extension to an id, or leave a picture's out."""
    if labels is None:
        if split_column:
            raise EvitError("--split-column names a column of the labels file: give --labels too")
        return None, None
    table = read_labels(labels, split_column)
    longer: dict[str, list[str]] = {}
    for file in table.files:
        longer.setdefault(Path(file).stem, []).append(file)

    def entry(name: str) -> str:
        first, *others = longer.get(name, [name.rpartition(".")[0] if is_named_as_picture(name) else name])
        if others:
            raise EvitError(f"{labels}: the image {name} may be {first} or {others[0]}: name it just {name}")
        return first

    names = [name if row >= 0 else entry(name) for name, row in zip(ids, table.rows_of(ids), strict=True)]
    missing = table.rows_of(names) < 0
    if missing.all():
        raise EvitError(
            f"{labels} names none of these images: its file column must hold ids such as {ids[0]}"
        )
    if ids[0] == "0" and missing[0] and (last := str(len(ids))) in longer and last not in ids:
        raise EvitError(
            f"{labels} counts from 1 to {last} and the rows count from 0, so each would get another's label: "
            "number its file column from 0"
        )
    if missing.any():
        logger.warning("warning: %s has no row for %d of the %d images", labels, missing.sum(), len(ids))
    return table.select(names)


def write_store(
    out: str | Path,
    ids: Sequence[str],
    images: Iterable[tuple[int, np.ndarray, np.ndarray]],
    tags: Tags,
    labels: np.ndarray | None,
    splits: np.ndarray | None,
) -> None:
    """Writes `images`, `CHUNK` at a time.

    Each is its row in `ids`, its lengths and its Huffman counts. Rows that do not come are left out.
    """
    remaining = iter(images)

    def chunks() -> Iterator[Chunk]:
        while some := list(itertools.islice(remaining, CHUNK)):
            rows, lengths, huffman = map(np.stack, zip(*some, strict=True))
            own_labels, own_splits = (None if column is None else column[rows] for column in (labels, splits))
            own_ids, photos = id_column([ids[row] for row in rows]), np.arange(len(rows))
            yield Chunk(Catalogue(own_ids, own_labels, own_splits, photos), Features(lengths, huffman), tags)

    write_chunks(str(out), chunks(), len(ids), "", Shard())
