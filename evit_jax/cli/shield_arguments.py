"""The arguments of each step of `evit shield`."""

import argparse
from pathlib import Path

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
    """Fit a Matryoshka projection on labelled embeddings and apply it, or apply a saved one."""
    _embeddings(parser)
    parser.add_argument("out", metavar="OUT", type=Path, help=f"the smaller embeddings: {_EMBEDDINGS}")
    _labels(parser, required=False)
    parser.add_argument(
        "--projection",
        metavar="FILE",
        type=Path,
        help="the projection to apply; with --labels, where to save it (default: beside OUT)",
    )
    parser.add_argument("--dim", type=int, help="dimensions to keep (default: 64, or all of a saved one's)")


def _keygen(parser: argparse.ArgumentParser) -> None:
    """Write DIR/secret, for the owner, and DIR/public, which is all that the host gets."""
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument(
        "--polyprotect",
        choices=("clear", "exact", "paper"),
        help="also hash with PolyProtect, for which Idiap lists patents: before encrypting (clear), under "
        "encryption with the owner dividing (exact), or under it with the paper's polynomial (paper)",
    )
    parser.add_argument(
        "--fit", metavar="EMBEDDINGS", type=Path, help="a sample to fit the polynomial on, for paper"
    )
    _hash_settings(parser)
    parser.add_argument("--overlap", type=int, help="numbers that two windows share (default: m - 1)")


def _enroll(parser: argparse.ArgumentParser) -> None:
    """Encrypt embeddings into a gallery, or add to one."""
    _embeddings(parser)
    parser.add_argument("gallery", metavar="GALLERY", type=Path, help="a folder")
    _keys(parser)
    parser.add_argument("--replace", action="store_true", help="change the vectors of ids already enrolled")
    parser.add_argument("--prefix", default="", metavar="TEXT", help="put this before each id")


def _remove(parser: argparse.ArgumentParser) -> None:
    """Take items out of a gallery."""
    parser.add_argument("gallery", metavar="GALLERY", type=Path)
    parser.add_argument("ids", metavar="ID", nargs="+")
    _keys(parser)


def _query(parser: argparse.ArgumentParser) -> None:
    """Encrypt queries."""
    _embeddings(parser)
    parser.add_argument("out", metavar="OUT", type=Path, help="a file for the host")
    _keys(parser)


def _match(parser: argparse.ArgumentParser) -> None:
    """The host's part: compute encrypted scores, with no secret."""
    parser.add_argument("gallery", metavar="GALLERY", type=Path)
    parser.add_argument("queries", metavar="QUERIES", type=Path, help="made by evit shield query")
    parser.add_argument("out", metavar="OUT", type=Path, help="a file for the owner")
    parser.add_argument("--public", required=True, metavar="FILE", type=Path, help="DIR/public")


def _reveal(parser: argparse.ArgumentParser) -> None:
    """Decrypt scores, and show each query's best matches."""
    parser.add_argument("scores", metavar="SCORES", type=Path, help="made by evit shield match")
    _keys(parser)
    _results(parser)


def _search(parser: argparse.ArgumentParser) -> None:
    """Search the gallery that a server hosts: query, match and reveal in one."""
    parser.add_argument("url", metavar="URL", help="a server started with evit serve --shield")
    _embeddings(parser)
    _keys(parser)
    _results(parser)
    parser.add_argument("--token-file", metavar="FILE", type=Path, help="its token (default: EVIT_TOKEN)")
    parser.add_argument("--ca-file", metavar="FILE", type=Path, help="a certificate to trust for https")


def _hash(parser: argparse.ArgumentParser) -> None:
    """Write PolyProtect templates in the clear, under keys made with --polyprotect."""
    _embeddings(parser)
    parser.add_argument("out", metavar="OUT", type=Path, help=_EMBEDDINGS)
    _keys(parser)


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
    parser.add_argument("embeddings", metavar="EMBEDDINGS", type=Path, help=_EMBEDDINGS)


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
