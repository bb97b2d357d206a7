"""Measure what the cipher hides and leaks, on your own photos.

Encrypts them in memory under each scheme, attacks the results as a server could, and writes one HTML page.
Sealed files are attacked by their sizes alone. It ends with a verdict in plain words.
"""

import argparse
import json
import logging
import sys

from evit_jax.cli.label_arguments import add_meaning_arguments, meanings_in

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("photos", metavar="PHOTOS", help="a folder of plain photos, or one photo")
    parser.add_argument("-o", "--out", default="audit.html", metavar="PAGE", help="default: audit.html")
    parser.add_argument("--json", action="store_true", help="also print every figure as JSON")
    parser.add_argument("--labels", metavar="CSV|folders", help="default: each photo's subfolder")
    add_meaning_arguments(parser)
    parser.add_argument("--limit", type=int, metavar="N", help="the most photos to take (default: 2000)")
    parser.add_argument("--exclude", action="append", metavar="GLOB", help="as for evit encrypt")
    parser.add_argument("--quality", type=int, help="as for evit encrypt")
    parser.add_argument("--steps", type=int, help="how long the attack on the shuffle trains (default: 300)")
    parser.add_argument("--puzzles", type=int, metavar="N", help="photos that it lays out (default: 20)")
    parser.add_argument("--seed", type=int, help="fixes the sample, the key and the training (default: 0)")


def run(args: argparse.Namespace) -> int:
    from evit_jax.audit.audit import audit, verdict_text
    from evit_jax.audit.page import check_page_path, write_audit_page

    check_page_path(args.out)
    names = ("labels", "limit", "quality", "steps", "puzzles", "seed", "exclude")
    result = audit(
        args.photos,
        meanings=meanings_in(args),
        **{name: value for name in names if (value := getattr(args, name)) is not None},
    )
    write_audit_page(result, args.out)
    if args.json:
        print(json.dumps(result.figures, indent=2), flush=True)
    logger.info("%s; wrote %s, which shows plain photos", result.report.summary(), args.out)
    print(verdict_text(result.figures["verdict"]), file=sys.stderr if args.json else sys.stdout)
    return 0 if result.report.ok else 1
