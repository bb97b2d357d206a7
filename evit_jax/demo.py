"""`evit demo`: encrypts a small collection as keyless files, trains on them, and draws a few searches.

The collection is pieces of the photos that scikit-image ships, or a sample of the user's own. The picture
shows each search as the server saw it, and as the owner sees it.
"""

import io
import itertools
import logging
import math
import os
import random
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from itertools import takewhile
from pathlib import Path
from posixpath import dirname
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image, ImageOps

from evit_base.errors import DataError, EvitError, require_extra
from evit_base.outputs import PRIVATE, atomic_file, check_output, make_folder, replace_file
from evit_jax.cipher.batch import Options, encrypt_tree
from evit_jax.cipher.codec import decrypt_bytes, encrypt_query
from evit_jax.cipher.keys import OwnerKey, generate_key
from evit_jax.cipher.labelling import FOLDERS, folder_labels
from evit_jax.cipher.report import Outcome
from evit_jax.cipher.sources import Source
from evit_jax.client.search import KeylessIndex
from evit_jax.features.extract import extract
from evit_jax.jpeg.formats import is_named_as_picture
from evit_jax.jpeg.rendition import decode
from evit_jax.search.index import Index
from evit_jax.search.update import update_index
from evit_jax.training.config import read_config
from evit_jax.training.loop import train
from input_pipeline.labels import NO_COLUMN, Meanings

logger = logging.getLogger(__name__)

# Only those in scikit-image's wheel: it downloads its other samples on first use.
SAMPLES = {
    "cat": "chelsea.png",
    "astronaut": "astronaut.png",
    "coffee": "coffee.png",
    "motorcycle": "motorcycle_left.png",
    "rocket": "rocket.jpg",
    "galaxies": "hubble_deep_field.jpg",
    "tissue": "ihc.png",
    "retina": "retina.jpg",
    "camera": "camera.png",
    "coins": "coins.png",
    "brick": "brick.png",
    "gravel": "gravel.png",
}
PIECES = 16
QUERIES = 3
MOST_PHOTOS = 400
PHOTOS_IN_A_ROW = 25
LISTING_SECONDS = 10
READING_SECONDS = 20
STEPS = 200
BATCH_SIZE = 64
RESULTS = 5
VIEWS_IN_ALL = 800
MOST_VIEWS_A_PHOTO = 16
MOST_SEALED_BYTES = 100 << 20
_AS_NAMED = Meanings(split_column=NO_COLUMN, lookalikes="keep")

SIGNATURE = {"Software": "evit demo"}
# The picture's layout, in pixels.
_DPI, _TILE = 100, (192, 128)
_GAP, _CAPTION, _LEFT, _ARROW, _TOP, _BETWEEN_SEARCHES = 10, 26, 130, 44, 128, 22
_INK, _FAINT, _SERVER = "#1c2330", "#566072", "#e9ecf2"


class Tile(NamedTuple):
    """One image's `cipher` file and `plain` file, with a caption for each."""

    cipher: bytes
    cipher_caption: str
    plain: bytes
    plain_caption: str


class Collection(NamedTuple):
    """Photos to encrypt and queries to ask.

    Attributes:
        names: Paths relative to the folder of photos.
        labelled: Whether each photo's folder is its label.
        queries: Files that are not in the collection.
        about: A sentence on where all these came from.
    """

    names: list[str]
    labelled: bool
    queries: list[Path]
    about: str


def run_demo(out: str | Path, photos: str | Path | None = None, steps: int | None = None) -> Path:
    """Runs the demo in a new folder `out/run-N`, and returns its picture, `out/demo.png`.

    Earlier runs are left as they are; only their picture is replaced. Only their owner may read either.

    Args:
        out: A folder, which may exist.
        photos: A folder of photos, which is only read. If they lie in subfolders, those are their
            labels. By default, pieces of the photos that scikit-image ships.
        steps: How long to train; `STEPS` by default.
    """
    picture = Path(out, "demo.png")
    check_replaceable(picture)
    if steps is not None and steps < 1:
        raise EvitError(f"--steps is {steps}: give 1 or more")
    source = None if photos is None else _open_photos(Path(photos), Path(out))
    runs = (Path(out, f"run-{number}") for number in itertools.count(1))
    run = next(folder for folder in runs if not os.path.lexists(folder))

    logger.info("1/5 The owner gathers photos in %s", run / "photos")
    if source is None:
        collection = sample_collection(run / "photos", run / "queries")
    else:
        collection = own_collection(source, run / "photos", run / "queries")

    logger.info(
        "2/5 The owner encrypts %d photos to %s, as keyless files", len(collection.names), run / "cipher"
    )
    key = generate_key(run / "key")
    _encrypt(run, collection, key)

    config_name = "compact-arcface" if collection.labelled else "compact-moco"
    logger.info("3/5 The server, with no key, extracts features and trains %s", config_name)
    _train(run, config_name, STEPS if steps is None else steps)

    logger.info("4/5 The server builds an index in %s", run / "index")
    update_index(run / "cipher", run / "index", run / "workdir")

    logger.info("5/5 The owner sends encrypted queries, and decrypts the results to %s", run / "results")
    with Index.open(run / "index") as opened:
        index = KeylessIndex(opened)
        searches = [_search(index, query, key, run, len(collection.names)) for query in collection.queries]
    draw(picture, searches, collection.about, results=RESULTS)
    logger.info("Search again with: evit search %s PHOTO --key %s --html FILE", run / "index", run / "key")
    return picture


def _open_photos(photos: Path, out: Path) -> Source:
    if photos.resolve() == out.resolve():
        raise EvitError(f"the demo would write among the photos in {photos}: choose another --out")
    return Source.open(photos, out)


def _encrypt(run: Path, collection: Collection, key: OwnerKey) -> None:
    heavy = sum((run / "photos" / name).stat().st_size for name in collection.names) > MOST_SEALED_BYTES
    if heavy:
        logger.info("to spare the disk, these cipher files are search-only, and decrypt to small copies")
    # So few photos would be learnt by heart, were it not for their views.
    views = min(MOST_VIEWS_A_PHOTO, VIEWS_IN_ALL // len(collection.names))
    options = Options(search_only=heavy, views=views, scheme="shuffled")
    encrypt_tree(
        run / "photos",
        run / "cipher",
        key,
        options,
        labels=FOLDERS if collection.labelled else None,
        meanings=_AS_NAMED,
    )


def _train(run: Path, config_name: str, steps: int) -> None:
    settings = [f"steps={steps}", f"batch_size={BATCH_SIZE}", "validation.fraction=0"]
    # The queue is longer than so small a collection.
    settings.append("moco.mask_own_keys=true")
    # The vote on classes would give every photo of the query's class a score of 1.00.
    settings += ["model.posterior=0", "model.vote=0"]
    config = read_config(config_name, settings)
    extract(run / "cipher", run / "features.npz")
    if train(config, run / "features.npz", run / "workdir").signal:
        raise KeyboardInterrupt
    # The largest file of a run, and the index is built from the cipher files.
    (run / "features.npz").unlink()


def _search(index: KeylessIndex, query: Path, key: OwnerKey, run: Path, photos: int) -> list[Tile]:
    """The query, the best results and, to give their scores a scale, the photo that ranks halfway down."""
    photo = query.read_bytes()
    cipher = encrypt_query(photo)
    tiles = [Tile(cipher, "under a one-time key", photo, str(query.relative_to(run)))]
    hits = index.by_photo(cipher, max(RESULTS, photos // 2))
    for rank, hit in enumerate(hits, 1):
        if RESULTS < rank < len(hits):
            continue
        stored = index.fetch(hit.id)
        result = decrypt_bytes(stored, key)
        if not result.header.search_only and result.data != (run / "photos" / result.path).read_bytes():
            raise EvitError(f"{result.path} changed while the demo ran: run it again")
        if rank <= RESULTS:
            with atomic_file(run / "results" / query.stem / result.path, durable=False) as file:
                file.write(result.data)
        tiles.append(Tile(stored, f"no. {rank}, score {hit.score:z.3f}", result.data, result.path))
    logger.info("%s found %s", query, ", ".join(tile.plain_caption for tile in tiles[1 : RESULTS + 1]))
    return tiles


def sample_collection(photos: Path, queries: Path) -> Collection:
    """Fills the two folders with pieces of scikit-image's photos."""
    require_extra("plots", "skimage")
    data = files("skimage.data")
    pictures = {label: decode(data.joinpath(name).read_bytes()) for label, name in SAMPLES.items()}
    return _cut_up(pictures, photos, queries, f"{len(pictures)} photos from scikit-image")


def own_collection(source: Source, photos: Path, queries: Path) -> Collection:
    """Fills `photos` with links to as many of the user's photos as a short run can take."""
    names: list[str] = []
    first_of_folder: dict[str, Image.Image] = {}
    first: list[Image.Image] = []
    for name, picture in _readable(source):
        names.append(name)
        if len(first) < QUERIES:
            first.append(picture)
        if len(first_of_folder) < QUERIES:
            first_of_folder.setdefault(dirname(name), picture)
    if not names:
        raise EvitError(f"{source.root} holds no photo that can be read: give a folder with photos in it")
    if len(names) == 1:
        return _cut_up({"piece": first[0]}, photos, queries, "your one photo")
    make_folder(photos, PRIVATE)
    for name in names:
        (photos / name).parent.mkdir(parents=True, exist_ok=True)
        (photos / name).symlink_to(Path(source.root, name))
    asked = list(first_of_folder.values()) if len(first_of_folder) == QUERIES else first
    crops = [_piece(picture, 0.92, picture.width / picture.height, random.Random(0)) for picture in asked]
    about = f"{len(names)} of your photos. Each query is one of them, cropped."
    return Collection(names, _is_labelled(names), _save_queries(crops, queries), about)


def _is_labelled(names: list[str]) -> bool:
    """Whether most of the photos lie in folders that are classes, and can be trained on."""
    try:
        table = folder_labels({name: (dirname(name), ()) for name in names}, _AS_NAMED)
    except DataError:
        return False
    sizes = Counter(filter(None, table.labels))
    classes = {label for label, size in sizes.items() if size > 1}
    splits = table.splits or ["train"] * len(table.labels)
    trained = {label for label, split in zip(table.labels, splits, strict=True) if split == "train"}
    return len(classes & trained) > 1 and 2 * sum(sizes[label] for label in classes) > len(names)


def _readable(source: Source) -> Iterator[tuple[str, Image.Image]]:
    """Photos in `_sampling_order`, until there are enough or the time is up."""
    names, count = _sampling_order(source), 0
    deadline = time.monotonic() + READING_SECONDS
    for name in names:
        if count == MOST_PHOTOS or time.monotonic() > deadline:
            logger.info("the demo takes %d photos, to stay short; evit encrypt takes them all", count)
            return
        try:
            found = source.read(name)
            if not isinstance(found, Outcome):
                yield name, decode(found.data)
                count += 1
        except (EvitError, OSError) as error:
            logger.warning("warning: left out %s: %s", name, getattr(error, "strerror", None) or error)


def _sampling_order(source: Source) -> list[str]:
    """Shuffled, but a run of photos from each folder in turn, so that any sample has several of a kind.

    Files that are not named as pictures come last.
    """
    deadline, generator = time.monotonic() + LISTING_SECONDS, random.Random(0)
    folders = defaultdict(list)
    for name in sorted(takewhile(lambda _: time.monotonic() < deadline, source.files())):
        folders[dirname(name)].append(name)
    places = {}
    for number, names in enumerate(generator.sample(list(folders.values()), len(folders))):
        generator.shuffle(names)
        for place, name in enumerate(sorted(names, key=is_named_as_picture, reverse=True)):
            places[name] = (not is_named_as_picture(name), place // PHOTOS_IN_A_ROW, number)
    return sorted(places, key=places.__getitem__)


def _cut_up(pictures: Mapping[str, Image.Image], photos: Path, queries: Path, origin: str) -> Collection:
    generator = random.Random(0)

    def cut(picture: Image.Image) -> Image.Image:
        return _piece(picture, generator.uniform(0.45, 0.8), 3 / 2, generator).resize((288, 192))

    names = []
    for label, picture in pictures.items():
        make_folder(photos / label, PRIVATE)
        for number in range(PIECES):
            names.append(f"{label}/{number:02}.jpg")
            cut(picture).save(photos / names[-1], quality=90)
    unseen = [cut(picture) for picture in list(pictures.values())[:QUERIES]]
    about = f"{len(names)} overlapping pieces of {origin}. Each query is a new piece."
    return Collection(names, len(pictures) > 1, _save_queries(unseen, queries), about)


def _piece(picture: Image.Image, scale: float, aspect: float, generator: random.Random) -> Image.Image:
    """A random box of that shape, `scale` times as wide as the widest that fits."""
    width = scale * min(picture.width, picture.height * aspect)
    size = math.ceil(width), math.ceil(width / aspect)
    left, top = (generator.randint(0, whole - part) for whole, part in zip(picture.size, size, strict=True))
    return picture.crop((left, top, left + size[0], top + size[1]))


def _save_queries(pictures: list[Image.Image], folder: Path) -> list[Path]:
    folder.mkdir(parents=True)
    paths = [folder / f"{number}.png" for number in range(1, len(pictures) + 1)]
    for picture, path in zip(pictures, paths, strict=True):
        picture.save(path)
    return paths


def check_replaceable(path: Path) -> None:
    """Refuses a file that is not an earlier picture of the demo's, and a folder that is read-only."""

    def is_ours(path: Path) -> bool:
        with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as picture:
            return SIGNATURE.items() <= picture.info.items()
        return False

    check_output(path, (), is_ours, "was not made by the demo")


def draw(path: Path, searches: Sequence[Sequence[Tile]], about: str, *, results: int | None = None) -> None:
    """Writes a PNG. A search is the query's tile, and then the results', best first.

    Tiles after that many `results` are set apart, for comparison.
    """
    columns = max(map(len, searches))
    apart = 1 + results if results and columns > 1 + results else None

    def left_of(column: int) -> int:
        return _LEFT + column * (_TILE[0] + _GAP) + sum(_ARROW for gap in (1, apart) if gap and column >= gap)

    row = _TILE[1] + _CAPTION + _GAP
    width = left_of(max(5, columns)) + 2 * _GAP
    height = _TOP + len(searches) * (2 * row + _BETWEEN_SEARCHES)
    figure = Figure(figsize=(width / _DPI, height / _DPI), dpi=_DPI)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0), autoscale_on=False)
    axes.set_axis_off()

    def write(x: float, y: float, text: str, size: float, colour: str = _INK, weight: str = "normal") -> None:
        axes.text(x, y, text, size=size, color=colour, weight=weight, va="center", parse_math=False)

    def show(x: int, y: int, file: bytes, caption: str) -> None:
        picture = ImageOps.contain(_at_most_four_to_one(decode(file)), _TILE)
        left, top = x + (_TILE[0] - picture.width) // 2, y + (_TILE[1] - picture.height) // 2
        box = (left, left + picture.width, top + picture.height, top)
        axes.imshow(picture, extent=box, aspect="auto", interpolation="none", zorder=2)
        write(x, y + _TILE[1] + _CAPTION / 2, _short(caption), 9, _FAINT)

    write(2 * _GAP, 36, "Searching photos that stay encrypted", 18, weight="bold")
    write(2 * _GAP, 70, about, 11, _FAINT)
    write(left_of(0), _TOP - 16, "Query", 12, weight="bold")
    write(left_of(1), _TOP - 16, "Results, best first", 12, weight="bold")
    if apart:
        write(left_of(apart), _TOP - 16, "For comparison", 12, weight="bold")
    for number, tiles in enumerate(searches):
        server = _TOP + number * (2 * row + _BETWEEN_SEARCHES) + _GAP
        owner = server + row
        axes.add_patch(Rectangle((_GAP, server - _GAP), width - 2 * _GAP, row, color=_SERVER))
        write(2 * _GAP, server + _TILE[1] / 2, "The server\nsaw", 12)
        write(2 * _GAP, owner + _TILE[1] / 2 + _GAP / 2, "The owner\nsees", 12)
        write(left_of(0) + _TILE[0] + 14, server + _TILE[1] / 2, "→", 22, _FAINT)
        for column, tile in enumerate(tiles):
            show(left_of(column), server, tile.cipher, tile.cipher_caption)
            show(left_of(column), owner, tile.plain, tile.plain_caption)

    png = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(png, format="png", metadata=SIGNATURE)
    replace_file(path, png.getvalue(), PRIVATE)


def _at_most_four_to_one(picture: Image.Image) -> Image.Image:
    """A thin strip would shrink to no pixels at all."""
    width, height = picture.size
    return picture.crop((0, 0, min(width, 4 * height), min(height, 4 * width)))


def _short(caption: str) -> str:
    printable = "".join(letter if letter.isprintable() else "?" for letter in caption)
    return printable if len(printable) <= 24 else "…" + printable[-23:]
