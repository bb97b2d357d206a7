"""`evit shield`: the commands that keep embeddings encrypted while they are searched."""

import argparse
import json
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from evit_base.errors import EvitError, printable, require_extra
from evit_jax.cli.archive import CONNECTION, NEW_INDEX, OUTPUTS, check_outputs, connection_in
from evit_jax.cli.arguments import (
    LABEL_WORDS,
    READING_LABELS,
    Arg,
    Args,
    Group,
    command,
    given,
    meanings_in,
    values,
)

if TYPE_CHECKING:
    from evit_jax.shield.enrolment import Legend
    from evit_jax.shield.hosts import Host
    from evit_jax.shield.keys import OwnerKeys
    from evit_jax.shield.scores import Answer
    from evit_jax.shield.vectors import Vectors

logger = logging.getLogger(__name__)


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("give a whole number, 0 or more")
    return int(text)


FILE = "an .npz, .parquet or .npy file"
SEALED = (
    Arg("--key KEY", "the owner's key file from evit keygen, to open a sealed index or photos", type=Path),
    *CONNECTION,
    NEW_INDEX,
)
EMBEDDINGS = Arg("EMBEDDINGS", f"{FILE}, or a sealed index's folder or URL"), *SEALED
GALLERY = Arg("GALLERY", "the gallery's folder", type=Path)
KEYS = Arg("--keys DIR", "the folder that evit shield keygen made", required=True, type=Path)
PLAIN = Arg("--plain", "allow a sealed index's embeddings to be written unencrypted")
IDENTITIES = "a table of identities, matched by its file or id column, or else in row order"
FITTING = (
    Arg("--identity-column NAME", "the column that holds the identities (default: identity, or else label)"),
    Group(READING_LABELS, *LABEL_WORDS),
    Arg("--seed N", "fixes the random choices (default: 0)", type=_seed, default=0),
)
HASH_SETTINGS = (
    Arg("--window -m M", "how many numbers PolyProtect hashes into one (default: 5)", type=int),
    Arg("--coefficient-range -C C", "PolyProtect's coefficients lie from -C to C (default: 50)", type=int),
)
RESULTS = (
    Arg("-k N", "how many matches to give for each query (default: 10)", type=int, default=10),
    Arg("--json", 'print a list of {"id", "score"} for each query'),
)


@command(
    Arg("DIR", "the folder to write", dest="folder", type=Path),
    Arg(
        "--polyprotect",
        "also hash with PolyProtect, for which Idiap lists patents: before encrypting (clear), under "
        "encryption with the owner dividing (exact), or under it with the paper's polynomial (paper)",
        choices=("clear", "exact", "paper"),
    ),
    Arg("--fit EMBEDDINGS", "for --polyprotect paper, a sample to fit the polynomial on"),
    *SEALED,
    *HASH_SETTINGS,
    Arg("--overlap N", "how many numbers two neighbouring windows share (default: M - 1)", type=int),
)
def evit_shield_keygen(args: Args) -> None:
    """Write DIR/secret, for the owner, and DIR/public, which is all that the host gets."""
    from evit_jax.shield.keys import HashSettings, generate_keys

    chosen = given(args, "window", "coefficient_range", "overlap")
    overlap = chosen.get("window", HashSettings.window) - 1
    settings = HashSettings(**{"overlap": overlap} | chosen) if chosen else None
    sample = None if args.fit is None else _embeddings_in(args, args.fit)
    fingerprint = generate_keys(args.folder, args.polyprotect, settings, sample)
    secret, public = args.folder / "secret", args.folder / "public"
    logger.info("made the key %s: back up %s, and give the host only %s", fingerprint, secret, public)


@command(
    *EMBEDDINGS,
    GALLERY,
    KEYS,
    Arg("--replace", "change the embeddings of ids that are already enrolled"),
    Arg("--prefix TEXT", "put this before each id", default=""),
    Arg(
        "--dim N",
        "compress a new gallery to N dimensions, and keep the projection in it, encrypted",
        type=int,
    ),
    Arg("--prune", "remove the items that are not in EMBEDDINGS"),
)
def evit_shield_enroll(args: Args) -> None:
    """Encrypt embeddings or a sealed index into a gallery, or add to one."""
    from evit_jax.shield.enrolment import enroll

    options = given(args, "replace", "prefix", "dim", "prune")
    done = enroll(_embeddings_in(args), args.gallery, args.keys, **options)
    logger.info("added %d, replaced %d, found %d already there; the gallery holds %d", *done)


@command(GALLERY, Arg("ID", "the id of an item to remove", dest="ids", nargs="+"), KEYS)
def evit_shield_remove(args: Args) -> None:
    """Remove items from a gallery."""
    from evit_jax.shield.enrolment import remove

    logger.info("the gallery now holds %d", remove(args.gallery, args.ids, args.keys))


@command(
    Arg("GALLERY", "the gallery's folder, or the URL of an evit serve --shield", dest="url"),
    Arg("[QUERY]", f"a photo, a cipher file, or embeddings in {FILE}", dest="embeddings"),
    Arg("--text WORDS", "search by words, in place of QUERY"),
    KEYS,
    *RESULTS,
    Arg("--model MODEL", "where the gallery's model is; other weights are refused"),
    *OUTPUTS,
    Arg(
        "--from PLACE",
        "the cipher files' folder or URL (default: the gallery's server, or the enrolled index's)",
        dest="files",
    ),
    Arg("--from-token-file FILE", "the token for --from, if it differs from the gallery's", type=Path),
    *SEALED,
)
def evit_shield_search(args: Args) -> int:
    """Search a gallery by a photo, words or embeddings: query, match and reveal in one step."""
    from evit_jax.evaluation.files import SUFFIXES
    from evit_jax.search.protocol import check_k
    from evit_jax.shield.hosts import open_host
    from evit_jax.shield.keys import load_keys
    from evit_jax.shield.remote import ask
    from evit_jax.shield.vectors import load_vectors

    check_k(args.k)
    if (args.embeddings is None) == (args.text is None):
        raise EvitError("give one thing to search for: a photo, embeddings, or --text WORDS")
    vectors = None
    if args.text is None and (_is_index(args.embeddings) or Path(args.embeddings).suffix.lower() in SUFFIXES):
        if args.save or args.html or args.model:
            raise EvitError("--save, --html and --model are for a search by a photo or words: leave them out")
        vectors = load_vectors(_embeddings_in(args))
    check_outputs(args, args.url, "gallery")
    keys = load_keys(args.keys)
    with open_host(args.url, keys, **connection_in(args)) as host:
        if vectors is None:
            return _search_photos(args, host, keys)
        _show(ask(host, vectors, keys, args.k), args.json, host.legend)
    return 0


def _search_photos(args: Args, host: "Host", keys: "OwnerKeys") -> int:
    from evit_jax.cipher.keys import load_key
    from evit_jax.client.results import open_results
    from evit_jax.client.search import read_query
    from evit_jax.search.protocol import client_token
    from evit_jax.shield.photos import PhotoGallery
    from evit_jax.shield.scores import Answer

    gallery, key = PhotoGallery(host, keys, args.model), load_key(args.key) if args.key else None
    if args.text is None:
        query = Path(args.embeddings).name, read_query(args.embeddings)
        hits = gallery.by_photo(query[1], args.k, key, args.embeddings)
    else:
        query, hits = (args.text, b""), gallery.by_words(args.text, args.k)
    failed = False
    if key and (args.save or args.html):
        token = client_token(args.from_token_file or args.token_file)
        with gallery.files(args.files, token=token, ca_file=args.ca_file) as files:
            for folder in files.photos.folders:
                check_outputs(args, Path(files.place.name, folder), "cipher folder")
            outputs = values(args, "save", "overwrite", "html")
            failed = bool(open_results(files, hits, key, **outputs, query=query).failed)
    _show([Answer(query[0], hits)], args.json, host.legend)
    return int(failed)


@command(
    *EMBEDDINGS,
    Arg("OUT", "the file to write, for the host", type=Path),
    KEYS,
    Arg(
        "--gallery GALLERY",
        "the folder or URL of a gallery enrolled with --dim, to compress the queries alike",
    ),
)
def evit_shield_query(args: Args) -> None:
    """Encrypt embeddings as queries."""
    from evit_jax.shield.queries import encrypt_queries

    embeddings = _embeddings_in(args)
    if args.gallery:
        from evit_jax.shield.hosts import open_host
        from evit_jax.shield.keys import load_keys
        from evit_jax.shield.vectors import load_vectors

        with open_host(args.gallery, load_keys(args.keys), **connection_in(args)) as host:
            embeddings = host.legend.compress(load_vectors(embeddings))
    logger.info("encrypted %d to %s", encrypt_queries(embeddings, args.out, args.keys), args.out)


@command(
    GALLERY,
    Arg("QUERIES", "a file from evit shield query", type=Path),
    Arg("OUT", "the file to write, for the owner", type=Path),
    Arg("--public FILE", "the public keys that evit shield keygen wrote", required=True, type=Path),
)
def evit_shield_match(args: Args) -> None:
    """Compute encrypted scores. This is the host's part, and needs no secret."""
    from evit_jax.shield.matching import match

    logger.info("scored %d to %s", match(args.gallery, args.queries, args.out, args.public), args.out)


@command(Arg("SCORES", "a file from evit shield match", type=Path), KEYS, *RESULTS)
def evit_shield_reveal(args: Args) -> None:
    """Decrypt scores, and show each query's best matches."""
    from evit_jax.shield.scores import reveal

    _show(reveal(args.scores, args.keys, args.k), args.json)


@command(
    *EMBEDDINGS,
    Arg("OUT", f"{FILE} for the smaller embeddings", type=Path),
    Arg("--labels CSV", IDENTITIES, type=Path),
    *FITTING,
    Arg(
        "--projection FILE",
        "a projection to apply, or where to save a new one (default: beside OUT)",
        type=Path,
    ),
    Arg(
        "--dim N", "dimensions to keep (default: 64 with --labels, or all of a saved projection's)", type=int
    ),
    PLAIN,
)
def evit_shield_compress(args: Args) -> None:
    """Project embeddings to fewer dimensions.

    It fits a projection, with labels or without, or applies one that was saved earlier.
    """
    from evit_jax.shield.transforms import compress

    options = given(args, "labels", "projection", "dim", "identity_column", "seed")
    _check_plain(args)
    projection = compress(_embeddings_in(args), args.out, meanings=meanings_in(args), **options)
    logger.info("wrote %s; compress queries alike with --projection %s", args.out, projection)


@command(*EMBEDDINGS, Arg("OUT", f"{FILE} for the templates", type=Path), KEYS, PLAIN)
def evit_shield_hash(args: Args) -> None:
    """Write unencrypted PolyProtect templates, under keys made with --polyprotect."""
    from evit_jax.shield.transforms import hash_embeddings

    _check_plain(args)
    logger.info("hashed %d to %s", hash_embeddings(_embeddings_in(args), args.out, args.keys), args.out)


@command(
    *EMBEDDINGS,
    Arg("--labels CSV", IDENTITIES, required=True, type=Path),
    *FITTING,
    Arg(
        "--attributes COLUMN",
        "columns for an attacker to guess (default: each other column that has a few classes, or numbers)",
        nargs="+",
    ),
    Arg(
        "--out DIR", "the report's folder (default: shield-report)", type=Path, default=Path("shield-report")
    ),
    Arg("--json", "print every figure as JSON, in place of the main table"),
    Arg("--dim N", "the compressed size (default: 64)", type=int),
    *HASH_SETTINGS,
    Arg("--epsilon X", "the privacy budget of the Laplace noise (default: 0.1)", type=float),
    Arg("--rows N", "the most rows to fit on, and to test on (default: 2000)", type=int),
    Arg("--encrypted-queries N", "how many searches to run in each encrypted scheme (default: 4)", type=int),
    Arg("--no-sweeps", "leave out the runs that vary each setting"),
)
def evit_shield_evaluate(args: Args) -> None:
    """Compare protections for accuracy, leakage, linkability, inversion and time."""
    require_extra("shield", "sklearn", "matplotlib")
    from evit_jax.shield.study.comparison import check_report, evaluate, summary, write_report
    from evit_jax.shield.study.measures import Settings

    names = ("identity_column", "attributes", "dim", "window", "coefficient_range", "epsilon", "rows", "seed")
    settings = Settings(sweeps=not args.no_sweeps, **given(args, *names, "encrypted_queries"))
    check_report(args.out)
    results = evaluate(_embeddings_in(args), args.labels, settings, meanings_in(args))
    page = write_report(results, args.out)
    print(json.dumps(results) if args.json else summary(results))
    logger.info("the tables and plots are in %s", page)


@command(
    subcommands=(
        evit_shield_keygen,
        evit_shield_enroll,
        evit_shield_remove,
        evit_shield_search,
        evit_shield_query,
        evit_shield_match,
        evit_shield_reveal,
        evit_shield_compress,
        evit_shield_hash,
        evit_shield_evaluate,
    )
)
def evit_shield(args: Args) -> int | None:
    """Encrypt embeddings, and search them while they stay encrypted.

    The owner runs keygen, enroll and search, or query and reveal. The host runs match, and holds no secret.
    """
    require_extra("shield", "tenseal")
    return args.subcommand.run(args)


def _check_plain(args: Args) -> None:
    if _is_index(args.embeddings) and not args.plain:
        raise EvitError(
            f"{args.subcommand.name} would write a sealed index's vectors unencrypted: give the index to "
            "evit shield enroll, whose --dim compresses in memory, or pass --plain if you want that file"
        )


def _is_index(source: str) -> bool:
    """Whether it can only be meant as a sealed index."""
    return source.lower().startswith(("http://", "https://")) or os.path.isdir(source)


def _embeddings_in(args: Args, source: str | None = None) -> "Path | Vectors":
    """The file that `source` or else EMBEDDINGS names, or the vectors of that sealed index."""
    source = args.embeddings if source is None else source
    if not _is_index(source):
        return Path(source)
    from evit_jax.cipher.keys import load_key
    from evit_jax.shield.sources import sealed_vectors

    key = load_key(args.key) if args.key else None
    return sealed_vectors(source, key, new_index=args.new_index, **connection_in(args))


def _show(answers: Sequence["Answer"], as_json: bool, legend: "Legend | None" = None) -> None:
    """Prints each query's matches, with the paths that `legend` knows."""

    def paths(name: str) -> list[str]:
        return [path] if legend and (path := legend.path(name)) else []

    if as_json:
        found = [
            [match._asdict() | dict(zip(["path"], paths(match.id), strict=False)) for match in matches]
            for _, matches in answers
        ]
        print(json.dumps(found))
        return
    for query, matches in answers:
        sys.stdout.writelines(
            "\t".join(map(printable, (query, f"{score:.6f}", name, *paths(name)))) + "\n"
            for name, score in matches
        )
