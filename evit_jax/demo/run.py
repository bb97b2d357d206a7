"""The whole job on a small collection: encrypt, extract, train, index, search and decrypt."""

import itertools
import logging
import os
from pathlib import Path

from evit_base.atomic import atomic_file
from evit_jax.cipher.batch import Options, encrypt_tree
from evit_jax.cipher.codec import decrypt_bytes, encrypt_query
from evit_jax.cipher.keys import OwnerKey, generate_key
from evit_jax.cipher.sources import Source
from evit_jax.client.search import KeylessIndex
from evit_jax.demo.photos import Collection, own_collection, sample_collection
from evit_jax.demo.picture import Tile, check_replaceable, draw
from evit_jax.errors import EvitError
from evit_jax.features.extract import extract
from evit_jax.search.index import Index
from evit_jax.search.update import update_index
from evit_jax.training.config import read_config
from evit_jax.training.loop import train

logger = logging.getLogger(__name__)

STEPS = 200
BATCH_SIZE = 64
RESULTS = 5
VIEWS_IN_ALL = 800
MOST_VIEWS_A_PHOTO = 16
MOST_SEALED_BYTES = 100 << 20


def run_demo(out: str | Path, photos: str | Path | None = None, steps: int | None = None) -> Path:
    """Runs the demo in a new folder `out/run-N`, and returns its picture, `out/demo.png`.

    Earlier runs are left as they are; only their picture is replaced.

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

    logger.info("2/5 The owner encrypts %d photos to %s", len(collection.names), run / "cipher")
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
        run / "photos", run / "cipher", key, options, labels="folders" if collection.labelled else None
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
