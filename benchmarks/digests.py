"""What a server's digests cost: an upload and a download with them, beside the same without.

    python -m benchmarks.digests [--model DIR] [--rounds 40]

The files are a made-up photo's, padded to two sizes. The server runs in a thread of this process, on
loopback, where no network hides the cost. The two kinds of request take turns.
"""

import argparse
import io
import os
import statistics
import tempfile
import threading
import time
import timeit
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import uvicorn
from PIL import Image

from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.cipher.keys import generate_key
from evit_jax.client.push import push
from evit_jax.search import index as index_module
from evit_jax.search import web
from evit_jax.search.index import Index
from evit_jax.search.server import create_app

SIZES = (100_000, 4_000_000)
PUSHED_FILES = 200
# An entry that gets no digest is handed out unchecked, as are those of older indexes.
NO_DIGEST = SimpleNamespace(sha256=lambda: SimpleNamespace(update=lambda _: None, hexdigest=lambda: None))


@contextmanager
def connected(index: Index) -> Iterator[HTTPConnection]:
    server = uvicorn.Server(web.configured(create_app(index)))
    with web.bind("127.0.0.1", 0, "port") as listener:
        listener.listen()
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            with closing(HTTPConnection(*listener.getsockname())) as connection:
                yield connection
        finally:
            server.should_exit = True
            thread.join()


def timed(connection: HTTPConnection, method: str, body: bytes | None = None) -> float:
    start = time.perf_counter()
    connection.request(method, "/images/photo.jpg", body)
    response = connection.getresponse()
    answer = response.read()
    if response.status >= 300:
        raise RuntimeError(answer)
    return time.perf_counter() - start


def idle_push(url: str, folder: Path, file: bytes) -> None:
    """A push that finds every file there, with and without the reading of both copies."""
    folder.mkdir()
    for number in range(PUSHED_FILES):
        (folder / f"{len(file)}-{number}.jpg").write_bytes(file)
    push(folder, url)
    full, quick = (
        min(timeit.repeat(partial(push, folder, url, quick=quick), number=1, repeat=3))
        for quick in (False, True)
    )
    rate = PUSHED_FILES * len(file) / full / 1e6
    print(f"idle push of {PUSHED_FILES}: {full:.2f} s, {rate:.0f} MB/s, {quick:.2f} s with --quick")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model")
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    Image.radial_gradient("L").convert("RGB").save(photo := io.BytesIO(), "JPEG")
    with (
        tempfile.TemporaryDirectory() as scratch,
        Index.open(Path(scratch, "index"), args.model, create=True) as index,
        connected(index) as connection,
    ):
        key = generate_key(Path(scratch, "key"))
        for size in SIZES:
            file = encrypt_bytes(photo.getvalue() + os.urandom(size), key, scheme="shuffled")
            times: dict[tuple[str, bool], list[float]] = {}
            for digests in [True, False] * args.rounds:
                with nullcontext() if digests else patch.object(index_module, "hashlib", NO_DIGEST):
                    times.setdefault(("upload", digests), []).append(timed(connection, "PUT", file))
                times.setdefault(("download", digests), []).append(timed(connection, "GET"))
            for job in ("upload", "download"):
                ours, bare = (statistics.median(times[job, digests]) * 1e3 for digests in (True, False))
                print(f"{job} of {size / 1e6:g} MB: {ours:.1f} ms, {bare:.1f} ms without, {ours / bare:.2f}x")
            idle_push(f"http://{connection.host}:{connection.port}", Path(scratch, str(size)), file)
            connection.close()


if __name__ == "__main__":
    main()
