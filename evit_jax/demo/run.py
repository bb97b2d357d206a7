"""The keyless way on a small collection: encrypt, extract, train, index, search and decrypt.

The collection is pieces of the photos that scikit-image ships, or a sample of the user's own.
"""

import itertools
import logging
import math
import os
import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from importlib.resources import files
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from PIL import Image

from evit_base.atomic import PRIVATE, atomic_file, make_folder
from evit_base.errors import DataError
from evit_jax.cipher.batch import Options, encrypt_tree
from evit_jax.cipher.codec import decrypt_bytes, encrypt_query
from evit_jax.cipher.keys import OwnerKey, generate_key
from evit_jax.cipher.labelling import FOLDERS, folder_labels
from evit_jax.cipher.report import Outcome
from evit_jax.cipher.sources import Source
from evit_jax.client.search import KeylessIndex
from evit_jax.demo.picture import Tile, check_replaceable, draw
from evit_jax.errors import EvitError, require_extra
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
            first_of_folder.setdefault(_folder_of(name), picture)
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
        table = folder_labels({name: (name.rpartition("/")[0], ()) for name in names}, _AS_NAMED)
    except DataError:
        return False
    sizes = Counter(filter(None, table.labels))
    classes = {label for label, size in sizes.items() if size > 1}
    splits = table.splits or ["train"] * len(table.labels)
    trained = {label for label, split in zip(table.labels, splits, strict=True) if split == "train"}
    return len(classes & trained) > 1 and 2 * sum(sizes[label] for label in classes) > len(names)


def _folder_of(name: str) -> str:
    return str(PurePosixPath(name).parent)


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
                yield name, decode(found[0])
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
        folders[_folder_of(name)].append(name)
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
