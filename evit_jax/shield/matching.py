"""The host's part: encrypted scores from an encrypted gallery and encrypted queries, by file or over HTTP.

It begins with the CKKS arithmetic, through Microsoft SEAL and with exact scales, and the three schemes. All
of it takes only the public key. Whatever takes the secret one is in `keys`.
"""

import functools
import io
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeAlias

# This is TenSEAL's binding that `tenseal.sealapi` re-exports. Going through the package would also load
# NumPy and a second copy of SEAL, which takes the host about as long as a search.
import _sealapi_cpp as seal

from evit_base.errors import EvitError
from evit_base.outputs import atomic_file
from evit_jax.shield.files import (
    BlockLayout,
    Gallery,
    Reader,
    Space,
    Writer,
    check_output,
    open_envelope,
    open_gallery,
    read_manifest,
)

if TYPE_CHECKING:
    from fastapi import FastAPI

Ciphertext: TypeAlias = Any

# Every rotation is composed of these. More keys would be quicker to use and slower to send and load.
ROTATION_STEPS = (16, 4, 1)

HASH_DEPTH = 3
POLYNOMIAL_DEGREE = 8

# The gallery is read once for this many queries, whose rotations stay in memory (4 MB a query, or 30 MB
# in the paper's scheme).
QUERIES_A_PASS = 16
MAX_BODY_BYTES = 32 << 20
_SERVED_NAME = "the server's gallery"


class Parameters(NamedTuple):
    """The ring's degree, and its primes' sizes: one that stays, one for each multiplication, one for keys."""

    degree: int
    prime_bits: tuple[int, ...]


class Ring:
    """One set of parameters, which SEAL checks for 128-bit security.

    A ciphertext's depth is the number of primes that it has used up. All ciphertexts of one depth have one
    scale, so sums are exact although the primes are only close to a power of two.
    """

    def __init__(self, parameters: Parameters) -> None:
        settings = seal.EncryptionParameters(seal.SCHEME_TYPE.CKKS)
        settings.set_poly_modulus_degree(parameters.degree)
        primes = seal.CoeffModulus.Create(parameters.degree, list(parameters.prime_bits))
        settings.set_coeff_modulus(primes)
        self.context = seal.SEALContext(settings, True, seal.SEC_LEVEL_TYPE.TC128)
        self.encoder, self.evaluator = seal.CKKSEncoder(self.context), seal.Evaluator(self.context)
        self.degree, self.slots = parameters.degree, parameters.degree // 2
        self.primes = [prime.value() for prime in reversed(primes[1:-1])]
        self.last_depth = len(self.primes)
        level = self.context.first_context_data()
        self.levels, self.scales = [level.parms_id()], [2.0 ** parameters.prime_bits[1]]
        for prime in self.primes:
            level = level.next_context_data()
            self.levels.append(level.parms_id())
            self.scales.append(self.scales[-1] ** 2 / prime)

    def depth(self, ciphertext: Ciphertext) -> int:
        return self.levels.index(ciphertext.parms_id())

    def encode(self, values: list[float] | float, depth: int, scale: float | None = None) -> Any:
        plain = seal.Plaintext()
        self.encoder.encode(values, self.levels[depth], scale or self.scales[depth], plain)
        return plain

    def load(self, kind: str, data: bytes) -> Any:
        """Makes the SEAL object of the class named `kind` from what `to_bytes` gave."""
        value = getattr(seal, kind)()
        with _nameless_file() as file:
            file.write(data)
            file.seek(0)
            value.load(self.context, f"/dev/fd/{file.fileno()}")
        return value

    def read(self, reader: Reader, kind: str) -> Any:
        """Loads the next frame. A checksum is no signature, so SEAL may still refuse it."""
        frame = reader.read()
        try:
            return self.load(kind, frame)
        except (ValueError, RuntimeError) as error:
            raise reader.damaged() from error

    def read_ciphertext(self, reader: Reader, depth: int) -> Ciphertext:
        ciphertext = self.read(reader, "Ciphertext")
        form = (ciphertext.size(), ciphertext.parms_id(), ciphertext.is_ntt_form(), ciphertext.scale)
        if form != (2, self.levels[depth], True, self.scales[depth]) or ciphertext.is_transparent():
            raise reader.damaged()
        return ciphertext


class Circuit:
    """Arithmetic on ciphertexts, slot by slot, with evaluation keys alone. It never changes its arguments."""

    def __init__(self, ring: Ring, relin_keys: Any, galois_keys: Any = None) -> None:
        self.ring, self._seal = ring, ring.evaluator
        self._relin_keys, self._galois_keys = relin_keys, galois_keys

    def add(self, first: Ciphertext | None, second: Ciphertext) -> Ciphertext:
        """The sum of two ciphertexts of one depth. None starts a running total."""
        return second if first is None else computed(self._seal.add, first, second)

    def add_number(self, ciphertext: Ciphertext, number: float) -> Ciphertext:
        plain = self.ring.encode(float(number), self.ring.depth(ciphertext))
        return computed(self._seal.add_plain, ciphertext, plain)

    def times_number(self, ciphertext: Ciphertext, number: float, depth: int) -> Ciphertext:
        """The product with a number, at any `depth` beyond the ciphertext's own."""
        ring = self.ring
        product = computed(self._seal.mod_switch_to, ciphertext, ring.levels[depth - 1])
        scale = ring.scales[depth] * ring.primes[depth - 1] / product.scale
        self._seal.multiply_plain_inplace(product, ring.encode(float(number), depth - 1, scale))
        return self.rescale(product)

    def lower(self, ciphertext: Ciphertext, depth: int) -> Ciphertext:
        return ciphertext if self.ring.depth(ciphertext) == depth else self.times_number(ciphertext, 1, depth)

    def multiply(self, first: Ciphertext, second: Ciphertext) -> Ciphertext:
        depth = max(self.ring.depth(first), self.ring.depth(second))
        return self.rescale(self.sum_products([(self.lower(first, depth), self.lower(second, depth))]))

    def sum_products(self, pairs: Iterable[tuple[Ciphertext, Ciphertext]]) -> Ciphertext:
        """A sum of products at one depth, relinearised once. It still needs `rescale`."""
        products = (computed(self._seal.multiply, first, second) for first, second in pairs)
        total = next(products)
        for product in products:
            self._seal.add_inplace(total, product)
        self._seal.relinearize_inplace(total, self._relin_keys)
        return total

    def rescale(self, ciphertext: Ciphertext) -> Ciphertext:
        rescaled = computed(self._seal.rescale_to_next, ciphertext)
        # The two differ by floating-point rounding at most, and SEAL adds only equal scales.
        rescaled.scale = self.ring.scales[self.ring.depth(rescaled)]
        return rescaled

    def squares(self, ciphertext: Ciphertext, exponent: int) -> list[Ciphertext]:
        """x, x^2, x^4 and so on, as far as x^`exponent` needs."""
        powers = [ciphertext]
        while 2 ** len(powers) <= exponent:
            powers.append(self.multiply(powers[-1], powers[-1]))
        return powers

    def term(self, number: float, factors: Sequence[Ciphertext], depth: int) -> Ciphertext:
        """`number` times `factors`, shallowest first, ending at `depth`.

        Each product is made as late as it can be, because deeper ciphertexts are smaller and quicker.
        """
        product = self.times_number(factors[0], number, depth - len(factors) + 1)
        return functools.reduce(self.multiply, factors[1:], product)

    def rotate(self, ciphertext: Ciphertext, slots: int) -> Ciphertext:
        """Moves slot i + `slots` to slot i."""
        for step in ROTATION_STEPS:
            times, slots = divmod(slots, step)
            for _ in range(times):
                ciphertext = computed(self._seal.rotate_vector, ciphertext, step, self._galois_keys)
        return ciphertext

    def fold(self, ciphertext: Ciphertext, stride: int, width: int) -> Ciphertext:
        """Puts in slot i the sum of slots i, i + `stride`, ... below i + `width`. Both are powers of two."""
        while stride < width:
            ciphertext = self.add(ciphertext, self.rotate(ciphertext, stride))
            stride *= 2
        return ciphertext


def binary_factors(squares: Sequence[Ciphertext], exponent: int) -> list[Ciphertext]:
    """Those of `Circuit.squares` whose product is x^`exponent`."""
    return [square for bit, square in enumerate(squares) if exponent >> bit & 1]


def to_bytes(value: Any) -> bytes:
    with _nameless_file() as file:
        value.save(f"/dev/fd/{file.fileno()}")
        file.seek(0)
        return file.read()


def computed(operation: Any, *arguments: Any) -> Ciphertext:
    """The result of one of SEAL's operations, which write it into their last argument."""
    result = seal.Ciphertext()
    operation(*arguments, result)
    return result


@contextmanager
def _nameless_file() -> Iterator[IO[bytes]]:
    """The binding saves and loads by path only. On Linux this keeps secret keys off the disk."""
    with (
        open(os.memfd_create("evit"), "w+b") if sys.platform == "linux" else tempfile.TemporaryFile() as file
    ):
        yield file


class Scheme(NamedTuple):
    """`depth` is that of stored ciphertexts, and `answer_parts` how many make up one block's scores.

    Queries are multiplied by `query_gain`, which lifts them clear of the noise that rotations add.
    """

    name: str
    parameters: Parameters
    depth: int
    answer_parts: int
    query_gain: float = 1.0

    @property
    def ring(self) -> Ring:
        return _ring(self.parameters)


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        # Unit vectors, whose dot product is their cosine.
        Scheme("unit", Parameters(8192, (60, 40, 60)), 0, 1, query_gain=256.0),
        # Hashed under encryption. The host returns the dot product and both squared norms.
        Scheme("exact", Parameters(16384, (60, *[40] * 4, 60)), HASH_DEPTH, 3),
        # Hashed under encryption. The host divides by the norms with a polynomial.
        Scheme("paper", Parameters(16384, (50, *[36] * 9, 60)), HASH_DEPTH, 1),
    )
}

_ring = functools.cache(Ring)


class PublicKey(NamedTuple):
    """All that the host holds. It can compute on ciphertexts, and neither make nor open them.

    `polynomial` has the coefficients of 1 / sqrt(1 + t), lowest first, in the `paper` scheme.
    """

    name: str
    fingerprint: str
    scheme: Scheme
    circuit: Circuit
    polynomial: tuple[float, ...]


def read_scheme(reader: Reader) -> Scheme:
    if (name := reader.field("scheme", str)) not in SCHEMES:
        raise EvitError(f"{reader.name} uses the unknown scheme {name!r}: upgrade evit-jax")
    return SCHEMES[name]


def load_public(path: str | Path) -> PublicKey:
    """Reads the file `public` that `generate_keys` wrote."""
    path = Path(path)
    if path.is_dir():
        raise EvitError(f"{path} is a folder: name the public key itself, {path / 'public'}")
    with open_envelope(path, "public") as reader:
        scheme = read_scheme(reader)
        ring = scheme.ring
        circuit = Circuit(ring, ring.read(reader, "RelinKeys"), ring.read(reader, "GaloisKeys"))
        reader.finish()
    polynomial = tuple(reader.field("polynomial", list))
    return PublicKey(str(path), reader.field("key", str), scheme, circuit, polynomial)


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


def mount(app: "FastAPI", gallery: Path, public: Path) -> None:
    """Adds `GET /shield`, `GET /shield/legend` and `POST /shield/match`, which follow later enrolments."""
    # Matching by files needs neither the server's libraries nor the time to load them.
    from anyio import CapacityLimiter, to_thread
    from fastapi import APIRouter, Depends, Request, Response

    from evit_jax.search.web import RAW_BODY, can_read, read_body

    class Bytes(Response):
        media_type = "application/octet-stream"

    key = load_public(public)
    with open_gallery(gallery, key.fingerprint, key.name):
        key = key._replace(name="the server's")
    router = APIRouter(prefix="/shield", dependencies=[Depends(can_read)])
    # SEAL holds the interpreter's lock, so a second search at once would only take more memory.
    turn = CapacityLimiter(1)

    @router.get("")
    def describe() -> dict[str, Any]:
        """The shielded gallery's key fingerprint, scheme, dimensions, number of items and legend's name."""
        manifest = read_manifest(gallery, key.fingerprint, key.name, _SERVED_NAME)
        return {
            "key": manifest.key,
            "scheme": key.scheme.name,
            "dim": manifest.space.dim,
            "items": manifest.items,
            "legend": manifest.legend,
        }

    @router.get("/legend", response_class=Bytes)
    def legend() -> Response:
        """The sealed file that tells the gallery's owner how to search it. Empty if there is none."""
        with open_gallery(gallery, key.fingerprint, key.name, _SERVED_NAME) as opened:
            return Bytes(opened.sealed_legend())

    def answer(body: bytes) -> bytes:
        queries, scores = Reader(io.BytesIO(body), "queries", "the request"), io.BytesIO()
        if queries.count("queries") > QUERIES_A_PASS:
            raise EvitError(f"a request holds at most {QUERIES_A_PASS} queries: send them in parts")
        with open_gallery(gallery, key.fingerprint, key.name, _SERVED_NAME) as opened:
            write_scores(scores, opened, queries, key)
        return scores.getvalue()

    @router.post("/match", openapi_extra=RAW_BODY, response_class=Bytes)
    async def match(request: Request) -> Response:
        """Takes a file of `evit shield query`, and answers with one for `evit shield reveal`."""
        body = await read_body(request, MAX_BODY_BYTES)
        return Bytes(await to_thread.run_sync(answer, body, limiter=turn))

    app.include_router(router)
