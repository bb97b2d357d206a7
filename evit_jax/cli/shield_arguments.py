"""The arguments of each step of `evit shield`."""

import argparse
from pathlib import Path

from evit_jax.cli.index_arguments import add_place_arguments
from evit_jax.cli.label_arguments import add_meaning_arguments

_EMBEDDINGS = ".npz, .parquet or .npy"


def add_steps(parser: argparse.ArgumentParser) -> None:
    steps = parser.add_subparsers(title="steps", metavar="STEP", dest="step", required=True)
    for name, add in {
        "compress": _compress,
        "keygen": _keygen,
        "enroll": _enroll,
        "remove": _remove,
        "query": _query,
        "match": _match,
        "reveal": _reveal,
        "search": _search,
        "hash": _hash,
        "evaluate": _evaluate,
    }.items():
        add(steps.add_parser(name, help=add.__doc__, description=add.__doc__))


def _compress(parser: argparse.ArgumentParser) -> None:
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


def _keygen(parser: argparse.ArgumentParser) -> None:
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


def _enroll(parser: argparse.ArgumentParser) -> None:
    """Encrypt embeddings or a sealed index into a gallery, or add to one."""
    _embeddings(parser)
    parser.add_argument("gallery", metavar="GALLERY", type=Path, help="a folder")
    _keys(parser)
    parser.add_argument("--replace", action="store_true", help="change the vectors of ids already enrolled")
    parser.add_argument("--prefix", default="", metavar="TEXT", help="put this before each id")
    parser.add_argument("--dim", type=int, help="compress a new gallery, and seal the projection in it")
    parser.add_argument("--prune", action="store_true", help="take out the items that EMBEDDINGS lacks")


def _remove(parser: argparse.ArgumentParser) -> None:
    """Take items out of a gallery."""
    parser.add_argument("gallery", metavar="GALLERY", type=Path)
    parser.add_argument("ids", metavar="ID", nargs="+")
    _keys_alone(parser)


def _query(parser: argparse.ArgumentParser) -> None:
    """Encrypt queries."""
    _embeddings(parser)
    parser.add_argument("out", metavar="OUT", type=Path, help="a file for the host")
    _keys(parser)
    parser.add_argument("--gallery", help="the folder or URL of one enrolled with --dim, to compress alike")


def _match(parser: argparse.ArgumentParser) -> None:
    """The host's part: compute encrypted scores, with no secret."""
    parser.add_argument("gallery", metavar="GALLERY", type=Path)
    parser.add_argument("queries", metavar="QUERIES", type=Path, help="made by evit shield query")
    parser.add_argument("out", metavar="OUT", type=Path, help="a file for the owner")
    parser.add_argument("--public", required=True, metavar="FILE", type=Path, help="DIR/public")


def _reveal(parser: argparse.ArgumentParser) -> None:
    """Decrypt scores, and show each query's best matches."""
    parser.add_argument("scores", metavar="SCORES", type=Path, help="made by evit shield match")
    _keys_alone(parser)
    _results(parser)


def _search(parser: argparse.ArgumentParser) -> None:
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


def _hash(parser: argparse.ArgumentParser) -> None:
    """Write PolyProtect templates in the clear, under keys made with --polyprotect."""
    _embeddings(parser)
    parser.add_argument("out", metavar="OUT", type=Path, help=_EMBEDDINGS)
    _keys(parser)
    _plain(parser)


def _evaluate(parser: argparse.ArgumentParser) -> None:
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


def _keys_alone(parser: argparse.ArgumentParser) -> None:
    """For a step without the owner's --key, which argparse would otherwise take as short for --keys."""
    _keys(parser)
    parser.add_argument("--key", type=_not_here, help=argparse.SUPPRESS)


def _not_here(_: str) -> None:
    raise argparse.ArgumentTypeError("this step takes --keys DIR, the folder made by evit shield keygen")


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
