"""Protect embeddings or a sealed index, and search them while they stay encrypted.

The owner runs keygen, enroll and search, or query and reveal. The host runs match, and holds no secret.
"""

import argparse
import json
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evit_base.text import printable
from evit_jax.cli.index_arguments import add_place_arguments, check_outputs, place_options
from evit_jax.cli.label_arguments import add_meaning_arguments, meanings_in
from evit_jax.errors import EvitError, require_extra

logger = logging.getLogger(__name__)

_EMBEDDINGS = ".npz, .parquet or .npy"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    steps = parser.add_subparsers(title="steps", metavar="STEP", dest="step", required=True)
    for name, (add, _) in _STEPS.items():
        add(steps.add_parser(name, help=add.__doc__, description=add.__doc__))


def run(args: argparse.Namespace) -> int | None:
    require_extra("shield", "tenseal", *(("sklearn", "matplotlib") if args.step == "evaluate" else ()))
    return _STEPS[args.step][1](args)


def _compress_arguments(parser: argparse.ArgumentParser) -> None:
    """Fit a projection to fewer dimensions, with labels or without, and apply it; or apply a saved one."""
    _embeddings(parser)
    parser.add_argument("out", metavar="OUT", type=Path, help=f"the smaller embeddings: {_EMBEDDINGS}")
    _labels(parser, required=False)
    parser.add_argument(
        "--projection",
        metavar="FILE",
        type=Path,
        help="the projection to apply; with --labels, where to save it (default: beside OUT)",
    )
    parser.add_argument("--dim", type=int, help="dimensions to keep (with --labels 64; of a saved one, all)")
    _plain(parser)


def _compress(args: argparse.Namespace) -> None:
    from evit_jax.shield.transforms import compress

    options = _given(args, "labels", "projection", "dim", "identity_column", "seed")
    _check_plain(args)
    projection = compress(_embeddings_of(args), args.out, meanings=meanings_in(args), **options)
    logger.info("wrote %s; compress queries alike with --projection %s", args.out, projection)


def _keygen_arguments(parser: argparse.ArgumentParser) -> None:
    """Write DIR/secret, for the owner, and DIR/public, which is all that the host gets."""
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument(
        "--polyprotect",
        choices=("clear", "exact", "paper"),
        help="also hash with PolyProtect, for which Idiap lists patents: before encrypting (clear), under "
        "encryption with the owner dividing (exact), or under it with the paper's polynomial (paper)",
    )
    parser.add_argument("--fit", metavar="EMBEDDINGS", help="a sample to fit the polynomial on, for paper")
    _sealed(parser)
    _hash_settings(parser)
    parser.add_argument("--overlap", type=int, help="numbers that two windows share (default: m - 1)")


def _keygen(args: argparse.Namespace) -> None:
    from evit_jax.shield.keys import generate_keys
    from evit_jax.shield.polyprotect import HashSettings

    given = _given(args, "window", "coefficient_range", "overlap")
    settings = (
        HashSettings(**{"overlap": given.get("window", HashSettings.window) - 1} | given) if given else None
    )
    sample = None if args.fit is None else _embeddings_of(args, args.fit)
    fingerprint = generate_keys(args.folder, args.polyprotect, settings, sample)
    logger.info(
        "made the key %s: back up %s, and give the host only %s",
        fingerprint,
        args.folder / "secret",
        args.folder / "public",
    )


def _enroll_arguments(parser: argparse.ArgumentParser) -> None:
    """Encrypt embeddings or a sealed index into a gallery, or add to one."""
    _embeddings(parser)
    parser.add_argument("gallery", metavar="GALLERY", type=Path, help="a folder")
    _keys(parser)
    parser.add_argument("--replace", action="store_true", help="change the vectors of ids already enrolled")
    parser.add_argument("--prefix", default="", metavar="TEXT", help="put this before each id")
    parser.add_argument("--dim", type=int, help="compress a new gallery, and seal the projection in it")
    parser.add_argument("--prune", action="store_true", help="take out the items that EMBEDDINGS lacks")


def _enroll(args: argparse.Namespace) -> None:
    from evit_jax.shield.enrolment import enroll

    options = _given(args, "replace", "prefix", "dim", "prune")
    done = enroll(_embeddings_of(args), args.gallery, args.keys, **options)
    logger.info("added %d, replaced %d, found %d already there; the gallery holds %d", *done)


def _remove_arguments(parser: argparse.ArgumentParser) -> None:
    """Take items out of a gallery."""
    parser.add_argument("gallery", metavar="GALLERY", type=Path)
    parser.add_argument("ids", metavar="ID", nargs="+")
    _keys(parser)


def _remove(args: argparse.Namespace) -> None:
    from evit_jax.shield.enrolment import remove

    logger.info("the gallery now holds %d", remove(args.gallery, args.ids, args.keys))


def _query_arguments(parser: argparse.ArgumentParser) -> None:
    """Encrypt queries."""
    _embeddings(parser)
    parser.add_argument("out", metavar="OUT", type=Path, help="a file for the host")
    _keys(parser)
    parser.add_argument("--gallery", help="the folder or URL of one enrolled with --dim, to compress alike")


def _query(args: argparse.Namespace) -> None:
    from evit_jax.shield.queries import encrypt_queries

    embeddings = _embeddings_of(args)
    if args.gallery:
        from evit_jax.search.protocol import client_token
        from evit_jax.shield.hosts import open_host
        from evit_jax.shield.keys import load_keys
        from evit_jax.shield.vectors import load_vectors

        token = client_token(args.token_file)
        with open_host(args.gallery, load_keys(args.keys), token=token, ca_file=args.ca_file) as host:
            embeddings = host.legend.compress(load_vectors(embeddings))
    logger.info("encrypted %d to %s", encrypt_queries(embeddings, args.out, args.keys), args.out)


def _match_arguments(parser: argparse.ArgumentParser) -> None:
    """The host's part: compute encrypted scores, with no secret."""
    parser.add_argument("gallery", metavar="GALLERY", type=Path)
    parser.add_argument("queries", metavar="QUERIES", type=Path, help="made by evit shield query")
    parser.add_argument("out", metavar="OUT", type=Path, help="a file for the owner")
    parser.add_argument("--public", required=True, metavar="FILE", type=Path, help="DIR/public")


def _match(args: argparse.Namespace) -> None:
    from evit_jax.shield.matching import match

    logger.info("scored %d to %s", match(args.gallery, args.queries, args.out, args.public), args.out)


def _reveal_arguments(parser: argparse.ArgumentParser) -> None:
    """Decrypt scores, and show each query's best matches."""
    parser.add_argument("scores", metavar="SCORES", type=Path, help="made by evit shield match")
    _keys(parser)
    _results(parser)


def _reveal(args: argparse.Namespace) -> None:
    from evit_jax.shield.scores import reveal

    _show(reveal(args.scores, args.keys, args.k), args.json)


def _search_arguments(parser: argparse.ArgumentParser) -> None:
    """Search a gallery by a photo, words or embeddings: query, match and reveal in one."""
    add = parser.add_argument
    add("url", metavar="GALLERY", help="its folder, or the URL of an evit serve --shield")
    # With nargs="?", Python 3.11 refuses a query that follows an option.
    add("embeddings", metavar="[QUERY]", help=f"a photo, a cipher file, or {_EMBEDDINGS}").required = False
    add("--text", metavar="WORDS", help="search by words")
    _keys(parser)
    _results(parser)
    add("--model", metavar="DIR", help="where the gallery's model is; other weights are refused")
    add("--save", type=Path, metavar="DIR", help="write the results' originals here")
    add("--overwrite", action="store_true", help="let --save replace different files")
    add("--html", type=Path, metavar="FILE", help="write a page of the results")
    add(
        "--from",
        dest="files",
        metavar="PLACE",
        help="the cipher files' folder or URL (default: the gallery's server, or the enrolled index's)",
    )
    add("--from-token-file", type=Path, metavar="FILE", help="that server's token, if it is another")
    _sealed(parser)


def _search(args: argparse.Namespace) -> int:
    from evit_jax.evaluation.files import SUFFIXES
    from evit_jax.search.protocol import client_token
    from evit_jax.shield.hosts import open_host
    from evit_jax.shield.keys import load_keys
    from evit_jax.shield.remote import ask
    from evit_jax.shield.scores import check_k
    from evit_jax.shield.vectors import load_vectors

    check_k(args.k)
    if (args.embeddings is None) == (args.text is None):
        raise EvitError("give one thing to search for: a photo, embeddings, or --text WORDS")
    vectors = None
    if args.text is None and (_is_index(args.embeddings) or Path(args.embeddings).suffix.lower() in SUFFIXES):
        if args.save or args.html or args.model:
            raise EvitError("--save, --html and --model are for a search by a photo or words: leave them out")
        vectors = load_vectors(_embeddings_of(args))
    check_outputs(args, args.url, "gallery")
    keys = load_keys(args.keys)
    with open_host(args.url, keys, token=client_token(args.token_file), ca_file=args.ca_file) as host:
        if vectors is None:
            return _search_photos(args, host, keys)
        _show(ask(host, vectors, keys, args.k), args.json, host.legend)
    return 0


def _search_photos(args: argparse.Namespace, host: "Host", keys: "OwnerKeys") -> int:
    from evit_jax.cipher.keys import load_key
    from evit_jax.client.results import open_results
    from evit_jax.client.search import read_query
    from evit_jax.search.protocol import client_token
    from evit_jax.shield.photos import PhotoGallery
    from evit_jax.shield.scores import Answer, Match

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
            outputs = {"save": args.save, "overwrite": args.overwrite, "html": args.html}
            failed = bool(open_results(files, hits, key, **outputs, query=query).failed)
    _show([Answer(query[0], [Match(*hit) for hit in hits])], args.json, host.legend)
    return int(failed)


def _hash_arguments(parser: argparse.ArgumentParser) -> None:
    """Write PolyProtect templates in the clear, under keys made with --polyprotect."""
    _embeddings(parser)
    parser.add_argument("out", metavar="OUT", type=Path, help=_EMBEDDINGS)
    _keys(parser)
    _plain(parser)


def _hash(args: argparse.Namespace) -> None:
    from evit_jax.shield.transforms import hash_embeddings

    _check_plain(args)
    logger.info("hashed %d to %s", hash_embeddings(_embeddings_of(args), args.out, args.keys), args.out)


def _evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    """Compare protections for accuracy, leakage, linkability, inversion and time, in tables and plots."""
    _embeddings(parser)
    _labels(parser, required=True)
    parser.add_argument(
        "--attributes",
        metavar="COLUMN",
        nargs="+",
        help="columns for an attacker to guess (default: each other column of a few classes, or of numbers)",
    )
    parser.add_argument(
        "--out", metavar="DIR", type=Path, default=Path("shield-report"), help="default: %(default)s"
    )
    parser.add_argument("--json", action="store_true", help="print every figure as JSON, not the main table")
    parser.add_argument("--dim", type=int, help="the compressed size (default: 64)")
    _hash_settings(parser)
    parser.add_argument("--epsilon", type=float, help="Laplace noise's privacy budget (default: 0.1)")
    parser.add_argument(
        "--rows", type=int, metavar="N", help="most rows to fit and to test on (default: 2000)"
    )
    parser.add_argument(
        "--encrypted-queries", type=int, metavar="N", help="searches to run in each scheme (default: 4)"
    )
    parser.add_argument("--no-sweeps", action="store_true", help="leave out the sweeps")


def _evaluate(args: argparse.Namespace) -> None:
    from evit_jax.shield.study.comparison import evaluate
    from evit_jax.shield.study.measures import Settings
    from evit_jax.shield.study.report import check_report, summary, write_report

    names = ("identity_column", "attributes", "dim", "window", "coefficient_range", "epsilon", "rows", "seed")
    settings = Settings(sweeps=not args.no_sweeps, **_given(args, *names, "encrypted_queries"))
    check_report(args.out)
    results = evaluate(_embeddings_of(args), args.labels, settings, meanings_in(args))
    page = write_report(results, args.out)
    print(json.dumps(results) if args.json else summary(results))
    logger.info("the tables and plots are in %s", page)


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _check_plain(args: argparse.Namespace) -> None:
    if _is_index(args.embeddings) and not args.plain:
        raise EvitError(
            f"{args.step} would write a sealed index's vectors unencrypted: give the index to evit shield "
            "enroll, whose --dim compresses in memory, or pass --plain if you want that file"
        )


if TYPE_CHECKING:
    from evit_jax.shield.enrolment import Legend
    from evit_jax.shield.hosts import Host
    from evit_jax.shield.keys import OwnerKeys
    from evit_jax.shield.scores import Answer
    from evit_jax.shield.vectors import Vectors


def _is_index(source: str) -> bool:
    """Whether it can only be meant as a sealed index."""
    return source.lower().startswith(("http://", "https://")) or os.path.isdir(source)


def _embeddings_of(args: argparse.Namespace, source: str | None = None) -> "Path | Vectors":
    """The file that `source` or else EMBEDDINGS names, or the vectors of that sealed index."""
    source = args.embeddings if source is None else source
    if not _is_index(source):
        return Path(source)
    from evit_jax.cipher.keys import load_key
    from evit_jax.shield.sources import sealed_vectors

    return sealed_vectors(source, load_key(args.key) if args.key else None, **place_options(args))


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


def _embeddings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "embeddings", metavar="EMBEDDINGS", help=f"{_EMBEDDINGS}; or a sealed index, or its URL"
    )
    _sealed(parser)


def _sealed(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--key", type=Path, help="the owner's, made by evit keygen, for an index or photos")
    add_place_arguments(parser)


def _plain(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plain", action="store_true", help="write a sealed index's vectors unencrypted")


def _keys(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--keys", required=True, metavar="DIR", type=Path, help="made by evit shield keygen")


def _labels(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument(
        "--labels",
        required=required,
        metavar="CSV",
        type=Path,
        help="identities, matched by its column file or id, or else in row order",
    )
    parser.add_argument("--identity-column", metavar="NAME", help="default: identity, or else label")
    add_meaning_arguments(parser, splits=False, column=False)
    parser.add_argument("--seed", type=_seed, default=0, help="default: %(default)s")


def _hash_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--window", "-m", type=int, metavar="M", help="PolyProtect's m (default: 5)")
    parser.add_argument("--coefficient-range", "-C", type=int, metavar="C", help="its C (default: 50)")


def _results(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-k", type=int, default=10, metavar="N", help="matches a query (default: %(default)s)"
    )
    parser.add_argument("--json", action="store_true", help='for each query, a list of {"id", "score"}')


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("give a whole number, 0 or more")
    return int(text)


_STEPS: dict[str, tuple[Callable[..., None], Callable[..., int | None]]] = {
    "compress": (_compress_arguments, _compress),
    "keygen": (_keygen_arguments, _keygen),
    "enroll": (_enroll_arguments, _enroll),
    "remove": (_remove_arguments, _remove),
    "query": (_query_arguments, _query),
    "match": (_match_arguments, _match),
    "reveal": (_reveal_arguments, _reveal),
    "search": (_search_arguments, _search),
    "hash": (_hash_arguments, _hash),
    "evaluate": (_evaluate_arguments, _evaluate),
}
