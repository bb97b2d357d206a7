"""The host's part: encrypted scores from an encrypted gallery and encrypted queries."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from evit_base.errors import EvitError
from evit_base.outputs import atomic_file
from evit_jax.shield.ckks import (
    POLYNOMIAL_DEGREE,
    Ciphertext,
    Circuit,
    PublicKey,
    binary_factors,
    load_public,
    to_bytes,
)
from evit_jax.shield.files import (
    BlockLayout,
    Gallery,
    Reader,
    Space,
    Writer,
    check_output,
    open_envelope,
    open_gallery,
)

# The gallery is read once for this many queries, whose rotations stay in memory (4 MB a query, or 30 MB
# in the paper's scheme).
QUERIES_A_PASS = 16


def match(
    gallery: str | Path,
    queries: str | Path,
    out: str | Path,
    public: str | Path | PublicKey,
) -> int:
    """Writes every query's encrypted score against every item to `out`, and returns the number of queries."""
    check_output(Path(out), "scores")
    public = public if isinstance(public, PublicKey) else load_public(public)
    with (
        open_gallery(Path(gallery), public.fingerprint, public.name) as opened,
        open_envelope(Path(queries), "queries") as reader,
        atomic_file(Path(out)) as file,
    ):
        return write_scores(file, opened, reader, public)


def write_scores(file: IO[bytes], gallery: Gallery, queries: Reader, public: PublicKey) -> int:
    """For each pass: its queries' sealed ids, then for each block its sealed ids and each query's answer."""
    queries.check_key(public.fingerprint, public.name)
    manifest, ring, count = gallery.manifest, public.scheme.ring, queries.count("queries")
    if not manifest.blocks:
        raise EvitError(f"{gallery.name} is empty: enroll embeddings first")
    manifest.space.check(Space.read(queries), queries.name, gallery.name)
    layouts = [BlockLayout(ring.slots, manifest.space.length, block.items) for block in manifest.blocks]
    header = {"length": manifest.space.length, "blocks": len(layouts), "pass": QUERIES_A_PASS}
    writer = Writer(file, "scores", {"key": public.fingerprint, "queries": count, **header})
    for start in _passes(count):
        rotations = []
        for _ in range(min(QUERIES_A_PASS, count - start)):
            writer.write(queries.read())
            query = ring.read_ciphertext(queries, public.scheme.depth)
            rotations.append(_rotations(public.circuit, query, max(layout.baby_steps for layout in layouts)))
        for block, layout in zip(manifest.blocks, layouts, strict=True):
            reader = gallery.reader(block)
            writer.write(reader.read())
            reader.read()
            for answer in _answers(public, reader, layout, rotations):
                writer.write(to_bytes(answer))
            reader.read()
            reader.finish()
    queries.finish()
    return count


def _passes(count: int) -> Iterable[int]:
    starts = range(0, count, QUERIES_A_PASS)
    if len(starts) == 1:
        return starts
    # Loading the progress bar would add a tenth to the time of one search.
    from tqdm import tqdm

    return tqdm(starts, unit="query", unit_scale=QUERIES_A_PASS, disable=None)


def _rotations(circuit: Circuit, query: Ciphertext, count: int) -> list[Ciphertext]:
    """The query rotated by 0, 1, 2, ..., each by one keyed step from an earlier one."""
    rotations = [query]
    for slots in range(1, count):
        step = 1 if slots % 4 else 4
        rotations.append(circuit.rotate(rotations[slots - step], step))
    return rotations


def _answers(
    public: PublicKey, block: Reader, layout: BlockLayout, queries: Sequence[list[Ciphertext]]
) -> Iterator[Ciphertext]:
    """Scores one block, holding only a giant step's diagonals at a time."""
    circuit, scheme = public.circuit, public.scheme

    def advance(total: Ciphertext | None, first: list[Ciphertext], second: list[Ciphertext]) -> Ciphertext:
        rotated = None if total is None else circuit.rotate(total, layout.baby_steps)
        return circuit.add(rotated, circuit.sum_products(zip(first, second, strict=False)))

    dots: list[Ciphertext | None] = [None] * len(queries)
    item_squares = None
    for _ in range(layout.giant_steps):
        diagonals = [scheme.ring.read_ciphertext(block, scheme.depth) for _ in range(layout.baby_steps)]
        dots = [advance(dot, diagonals, query) for dot, query in zip(dots, queries, strict=True)]
        if scheme.name != "unit":
            item_squares = advance(item_squares, diagonals, diagonals)
    if scheme.name == "paper":
        item_squares = circuit.fold(item_squares, layout.diagonals, layout.width)
    for dot, (query, *_) in zip(dots, queries, strict=True):
        if scheme.name == "unit":
            yield circuit.rescale(dot)
            continue
        query_squares = circuit.sum_products([(query, query)])
        if scheme.name == "exact":
            yield from map(circuit.rescale, (dot, item_squares, query_squares))
        else:
            dot = circuit.fold(dot, layout.diagonals, layout.width)
            query_squares = circuit.fold(query_squares, 1, layout.width)
            yield _cosine(public, *map(circuit.rescale, (dot, item_squares, query_squares)))


def _cosine(
    public: PublicKey, dot: Ciphertext, item_squares: Ciphertext, query_squares: Ciphertext
) -> Ciphertext:
    """dot * P(|p|^2 |q|^2 - 1). Each term takes in the dot product, which saves a multiplication's depth."""
    circuit = public.circuit
    t = circuit.add_number(circuit.multiply(item_squares, query_squares), -1)
    squares = circuit.squares(t, POLYNOMIAL_DEGREE)
    terms = (
        circuit.term(coefficient, [dot, *binary_factors(squares, exponent)], circuit.ring.last_depth)
        for exponent, coefficient in enumerate(public.polynomial)
    )
    return functools.reduce(circuit.add, terms)
