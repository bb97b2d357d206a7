"""A sealed index under CKKS: its cost beside local ranking, its scores, and what compression loses.

    python -m benchmarks.sealed_ckks cost [--items 10000 100000]
    python -m benchmarks.sealed_ckks scores INDEX KEY COREL [--queries 250]
    python -m benchmarks.sealed_ckks compression INDEX KEY COREL

`benchmarks.sealed` makes the indexes: of the test photos for `scores`, and with --validation and SigLIP
for `compression`.
"""

import argparse
import os
import shutil
import socket
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import uvicorn

from benchmarks.corel import rows
from benchmarks.sealed import synthetic_index
from benchmarks.shield import random_vectors, seconds
from evit_jax.cipher.keys import OwnerKey, load_owner_key
from evit_jax.client.sealed.index import open_sealed
from evit_jax.evaluation.metrics import DEPTH, query_scores
from evit_jax.search.index import Index
from evit_jax.search.server import create_app
from evit_jax.search.store import SERVED
from evit_jax.shield import matching, remote
from evit_jax.shield.enrolment import enroll
from evit_jax.shield.keys import OwnerKeys, generate_keys
from evit_jax.shield.sources import sealed_vectors
from evit_jax.shield.vectors import Projection, Vectors, as_vectors, principal_projection

SIGLIP_DIM = 768
# Uncompressed, an item takes 30 KB.
MOST_UNCOMPRESSED = 10_000


@contextmanager
def _serving(app: Any) -> Iterator[tuple[str, Counter[str]]]:
    """A server on loopback, and the bytes of the bodies that have gone `up` and `down`."""
    moved: Counter[str] = Counter()

    async def counting(scope: Any, receive: Any, send: Any) -> None:
        async def up() -> Any:
            message = await receive()
            moved["up"] += len(message.get("body", b""))
            return message

        async def down(message: Any) -> None:
            moved["down"] += len(message.get("body", b""))
            await send(message)

        await app(scope, up, down)

    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        server = uvicorn.Server(uvicorn.Config(counting, log_config=None, ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", moved
        finally:
            server.should_exit = True
            thread.join()


def _searches(app: Any, search: Callable[[str], object]) -> list[str]:
    """The seconds and bytes of a first search and a later one. Each connects afresh, as a command does."""
    cells = []
    with _serving(app) as (url, moved):
        for _ in range(2):
            moved.clear()
            elapsed = seconds(lambda: search(url))
            cells.append(f"{elapsed:.2f} s; {moved['up'] / 1e6:.2f} up, {moved['down'] / 1e6:.2f} down")
    return cells


def _row(name: str, stored: Path, *cells: str) -> None:
    size = sum(path.stat().st_size for path in stored.rglob("*") if path.is_file())
    print("|", " | ".join([name, f"{size / 1e6:,.0f}", *cells]), "|", flush=True)


def cost(folder: Path, items: int) -> None:
    """Prints the costs of local and CKKS search, for docs/shield.md. No time includes the encoder."""
    key, query = OwnerKey.generate(), random_vectors(1, SIGLIP_DIM)
    index, gallery, keys = folder / "index", folder / "gallery", folder / "keys"
    synthetic_index(index, key, items, SIGLIP_DIM)
    generate_keys(keys)

    def rank(place: str) -> None:
        with open_sealed(place, key) as opened:
            opened.nearest(query.unit[0])

    with open_sealed(index, key) as opened:
        warm = seconds(lambda: opened.nearest(query.unit[0]), 9)
    with Index.open(folder / "server", create=True) as store:
        shutil.copytree(index, folder / "server" / SERVED, dirs_exist_ok=True)
        _row(f"{items:,}, local", index, "", *_searches(create_app(store), rank), f"{warm * 1e3:.1f} ms")
        for dim in (128, 256, SIGLIP_DIM)[: 3 if items <= MOST_UNCOMPRESSED else 2]:
            start = time.perf_counter()
            enroll(sealed_vectors(index, key), gallery, keys, dim=dim)
            enrolling = f"{time.perf_counter() - start:.1f} s"
            matching.mount(app := create_app(store), gallery, keys / "public")
            searches = _searches(app, lambda url: remote.search(url, query, keys))
            _row(f"{items:,}, CKKS at {dim}", gallery, enrolling, *searches, "")
            shutil.rmtree(gallery)


def _by_file(index: Path, key: OwnerKey) -> dict[str, np.ndarray]:
    vectors = sealed_vectors(index, key)
    assert vectors.photos
    names = (Path(vectors.photos.files[name][0]).name for name in vectors.ids)
    return dict(zip(names, vectors.unit, strict=True))


def scores(folder: Path, index: Path, key: OwnerKey, corel: Path, count: int) -> None:
    """Enrolls each split's test photos, uncompressed, and asks a sample of them both ways."""
    vectors = _by_file(index, key)
    generate_keys(folder / "keys")
    for split in "ab":
        tested = [row for row in rows(corel) if row[f"split_{split}"] == "test"]
        gallery = as_vectors(np.stack([vectors[row["file"]] for row in tested]))
        labels = np.array([row["label"] for row in tested])
        sample = np.random.default_rng(0).permutation(len(tested))[:count]
        enroll(gallery, folder / split, folder / "keys")
        queries = as_vectors(gallery.unit[sample], sample.tolist())
        answers = remote.search(folder / split, queries, OwnerKeys(folder / "keys"), DEPTH + 1)
        ranked = [[int(name) for name, _ in found if name != query][:DEPTH] for query, found in answers]
        hits = labels[ranked] == labels[sample, None]
        precisions = hits * hits.cumsum(axis=1) / np.arange(1, DEPTH + 1)
        encrypted = {
            "map_at_100_hits": precisions[:, :-1].sum(axis=1) / np.maximum(hits[:, :-1].sum(axis=1), 1),
            "map_at_100": precisions.sum(axis=1) / ((labels == labels[sample, None]).sum(axis=1) - 1),
        }
        plain = query_scores(gallery.unit, labels)
        for name, found in encrypted.items():
            print(
                f"split {split}, {name}: CKKS {found.mean():.5f} and plain {plain[name][sample].mean():.5f} "
                f"on {len(sample)} queries, of which none differs by over "
                f"{np.abs(found - plain[name][sample]).max():.1e}; plain on all {plain[name].mean():.5f}",
                flush=True,
            )


def compression(index: Path, key: OwnerKey, corel: Path, k: int = 5) -> None:
    """Precision at `k`, and the share of the uncompressed best `k` that stay. CKKS would change neither."""
    vectors, label_of = _by_file(index, key), {row["file"]: row["label"] for row in rows(corel)}
    photos, labels = as_vectors(np.stack([*vectors.values()])), np.array([label_of[n] for n in vectors])
    lines = Path(__file__).with_name("corel_words.txt").read_text().splitlines()[1:]
    phrases = {label: phrase for label, phrase in (line.split(" ", 1) for line in lines) if label in labels}
    with open_sealed(index, key) as opened:
        words = as_vectors(opened.encoder.embed_words([*phrases.values()]))

    def best(queries: Vectors, projection: Projection | None) -> np.ndarray:
        asked, held = (projection.apply(each) if projection else each for each in (queries, photos))
        itself = int(queries is photos)
        return np.argsort(-asked.unit @ held.unit.T, axis=1)[:, itself : itself + k]

    mean = photos.unit.mean(axis=0)
    centred = Projection(
        mean, principal_projection(photos._replace(unit=photos.unit - mean), 128).weights, {}
    )
    others = as_vectors(photos.unit[labels.astype(int) % 2 == 0])
    print(f"{len(labels)} photos and {len(phrases)} phrases")
    for name, projection in {
        "uncompressed": None,
        **{str(dim): principal_projection(photos, dim) for dim in (256, 128, 64)},
        "128, fitted on half of the classes": principal_projection(others, 128),
        "128, centred": centred,
    }.items():
        figures = []
        for kind, queries, wanted in (("words", words, np.array([*phrases])), ("photos", photos, labels)):
            found, full = best(queries, projection), best(queries, None)
            kept = (found[:, :, None] == full[:, None, :]).any(axis=2).mean()
            figures.append(f"{kind} {(labels[found] == wanted[:, None]).mean():.3f} right, {kept:.3f} kept")
        print(f"{name}: {'; '.join(figures)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    jobs = parser.add_subparsers(dest="job", required=True)
    jobs.add_parser("cost").add_argument("--items", type=int, nargs="+", default=[10_000, 100_000])
    for job in (scoring := jobs.add_parser("scores"), jobs.add_parser("compression")):
        for name in ("index", "key", "corel"):
            job.add_argument(name, type=Path)
    scoring.add_argument("--queries", type=int, default=250, help="a split (default: %(default)s)")
    args = parser.parse_args()
    if args.job == "compression":
        return compression(args.index, load_owner_key(args.key), args.corel)
    for items in args.items if args.job == "cost" else [0]:
        with tempfile.TemporaryDirectory() as folder:
            if args.job == "scores":
                return scores(Path(folder), args.index, load_owner_key(args.key), args.corel, args.queries)
            os.environ.update(XDG_CACHE_HOME=folder, XDG_STATE_HOME=folder)
            cost(Path(folder), items)


if __name__ == "__main__":
    main()
