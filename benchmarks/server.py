"""Query time over HTTP, alone and under load, beside the same search in one process.

    python -m benchmarks.server CIPHER [--model DIR]

It indexes CIPHER, starts `evit serve` on loopback, and sends cipher JPEGs, so extraction and embedding
are in every time. The clients run on the same machine and share its cores with the server.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import numpy as np

from evit_jax.jpeg.folder import cipher_ids, photo_of
from evit_jax.jpeg.header import read_cipher_jpeg
from evit_jax.search.index import Index
from evit_jax.search.update import update_index

CLIENTS = 16


@contextmanager
def server(index: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "evit_jax", "serve", str(index), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            yield next(line for line in process.stderr if line.startswith("serving")).split("//")[1].strip()
        finally:
            process.terminate()


def call(connection: HTTPConnection, method: str, path: str, body: bytes) -> None:
    connection.request(method, path, body)
    response = connection.getresponse()
    answer = json.loads(response.read())
    if response.status >= 300:
        raise RuntimeError(answer)


def timings(action: Callable[[bytes], object], bodies: Sequence[bytes], seconds: float) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    for body in itertools.cycle(bodies):
        if (start := time.perf_counter()) > end:
            break
        action(body)
        times.append(time.perf_counter() - start)
    return times


def searching(address: str, queries: Sequence[bytes], seconds: float) -> list[float]:
    with closing(HTTPConnection(address)) as connection:
        return timings(lambda query: call(connection, "POST", "/search?k=10", query), queries, seconds)


def uploading(address: str, files: Sequence[bytes], seconds: float) -> list[float]:
    paths = (f"/images/uploads/{number}.jpg" for number in itertools.count())
    with closing(HTTPConnection(address)) as connection:
        return timings(lambda file: call(connection, "PUT", next(paths), file), files, seconds)


def report(name: str, times: Sequence[float], seconds: float) -> float:
    median, slow = np.percentile(times, [50, 99]) * 1e3
    print(
        f"{name}: median {median:.1f} ms, 99th percentile {slow:.1f} ms, {len(times) / seconds:.0f} a second"
    )
    return median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cipher", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--seconds", type=float, default=8, help="for each measurement")
    args = parser.parse_args()
    photos = [args.cipher / image for image in cipher_ids(args.cipher) if not photo_of(image)][:1000]
    queries, files = [read_cipher_jpeg(path) for path in photos], [path.read_bytes() for path in photos[:200]]

    with tempfile.TemporaryDirectory() as scratch:
        for name in ("first index", "update with nothing new"):
            start = time.perf_counter()
            update_index(args.cipher, scratch, args.model)
            print(f"{name}: {time.perf_counter() - start:.1f} s")
        with Index.open(scratch) as index:
            print(f"{len(index):,} photos, {index.model.config.kind} model, {index.dim} dimensions")
            index.compile()
            bare = report(
                "in one process", timings(index.search, queries, args.seconds / 4), args.seconds / 4
            )
        with server(Path(scratch)) as address, ThreadPoolExecutor(CLIENTS + 1) as pool:
            alone = report("one client", searching(address, queries, args.seconds), args.seconds)
            print(f"over HTTP it takes {alone / bare:.2f}x")
            uploads = pool.submit(uploading, address, files, args.seconds)
            clients = [
                pool.submit(searching, address, queries[n::CLIENTS], args.seconds) for n in range(CLIENTS)
            ]
            report(f"{CLIENTS} clients", [t for client in clients for t in client.result()], args.seconds)
            report("uploads meanwhile", uploads.result(), args.seconds)


if __name__ == "__main__":
    main()
