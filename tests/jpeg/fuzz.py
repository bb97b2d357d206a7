"""Fuzzes the container parser and the walker with Numba's bounds checks on.

    python -m tests.jpeg.fuzz --seconds 1200

Any exception but EvitError is a finding, as is a changed file that decrypts, or a scan on which the
walker and the reference disagree. The input of a finding is saved in the current folder.
"""

import argparse
import os
import random
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path


def mutate(data, draw, hot):
    """A few changes, most of them within the first `hot` bytes or the last few."""
    data = bytearray(data)
    for _ in range(draw.choice((1, 1, 1, 2, 8))):
        at = draw.choice((draw.randrange(hot), draw.randrange(len(data) + 1), len(data) - draw.randrange(9)))
        span = draw.choice((1, 1, 2, 4, 64, 3000))
        filler = draw.choice((b"\0", b"\xff", b"\xff\0", b"\xfe", b"\x7f", draw.randbytes(3)))
        match draw.randrange(6):
            case 0 if 0 <= at < len(data):
                data[at] ^= 1 << draw.randrange(8)
            case 1:
                del data[at : at + span]
            case 2:
                data[at:at] = filler * span
            case 3:
                data[at : at + span] = (filler * span)[:span]
            case 4:
                data[at : at + span] = draw.randbytes(span).replace(b"\xff", b"\xfe")
            case 5:
                del data[at:]
    return bytes(data)


def fuzz(seconds, seed):
    import numpy as np

    from evit_base.errors import EvitError
    from evit_jax.cipher import codec
    from evit_jax.cipher.keys import OwnerKey
    from evit_jax.jpeg import header, walker
    from evit_jax.jpeg.rendition import Rendition
    from tests.cipher import reference

    with suppress(IndexError):
        walker._reorder(np.zeros(4, np.uint32), np.zeros(2, np.uint64), np.array([1]))
        raise SystemExit("bounds checks are off: point NUMBA_CACHE_DIR at an empty folder")

    draw, key, tally = random.Random(seed), OwnerKey(bytes(32)), Counter()
    scans = [reference.random_scan(draw, density) for density in (0, 0.3, 0.8, 1)]
    record = codec.Record.of(b"original", "a/b.jpg")
    files = [
        b"".join(codec.seal(key, Rendition(scan, 90, False), record, original, scheme))
        for scan in scans[:2]
        for original, scheme in ((b"original", "shuffled"), (None, "paper"))
    ]
    files.append(b"".join(codec.seal_original(key, record, b"original")))

    def outcome(function, *arguments):
        try:
            return function(*arguments)
        except EvitError:
            return None

    def try_file(data):
        outcome(header.read_header, data)
        outcome(walker.read_features, data)
        assert outcome(codec.decrypt_bytes, data, key) is None or data in files

    def try_scan(scan):
        found = outcome(lambda: walker.Scan.unstuff(scan).measure())
        scrambled = outcome(codec.scramble, scan, bytes(32), "shuffled")
        assert (found is None) == (scrambled is None)
        if found:
            tally["valid scans"] += 1
            assert codec.unscramble(scrambled, bytes(32), "shuffled") == scan
        if draw.random() < 0.01:
            tally["compared with the reference"] += 1
            try:
                expected = reference.features(scan)
            except ValueError:
                expected = None
            assert expected == (found and (found[0].tolist(), found[1].tolist()))

    def try_record(packed):
        packed = packed[:4352].ljust(256, b"\0")
        found = outcome(codec.Record.unpack, packed)
        assert found is None or found.pack() == packed

    targets = [(try_file, files, 90), (try_scan, scans, 8), (try_record, [record.pack()], 64)]
    try_file(files[0])
    end, started = time.monotonic() + seconds, time.process_time()
    while time.monotonic() < end:
        target, seeds, hot = draw.choices(targets, (4, 4, 1))[0]
        data = mutate(draw.choice(seeds), draw, hot)
        try:
            target(data)
        except Exception:
            Path(f"finding-{target.__name__}-{seed}.bin").write_bytes(data)
            raise
        tally["inputs"] += 1
    print(f"seed {seed}: no finding in {time.process_time() - started:.1f} s of CPU, {dict(tally)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        # Numba's usual cache holds code that was compiled without the checks.
        os.environ.setdefault("NUMBA_CACHE_DIR", cache)
        os.environ["NUMBA_BOUNDSCHECK"] = "1"
        fuzz(arguments.seconds, arguments.seed)
