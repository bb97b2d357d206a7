"""Find the images most like a photo, or some words, in an index or on a server.

A sealed index is opened with --key and ranked here, so the query never leaves this machine. For a keyless
index, a photo is encrypted under a key used only once, and with --key the results are fetched and decrypted.
"""

import argparse
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from evit_jax.cli.index_arguments import (
    add_filter_arguments,
    add_index_arguments,
    check_outputs,
    filter_of,
    index_options,
)
from evit_jax.errors import EvitError

if TYPE_CHECKING:
    from evit_jax.client.sealed.index import SealedIndex
    from evit_jax.search.protocol import Hit

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("index", metavar="INDEX", help="an index's folder, or a server's URL")
    query = parser.add_argument("query", type=Path, metavar="[QUERY]", help="a photo or a cipher file")
    # With nargs="?", argparse would take it as absent whenever an option follows INDEX.
    query.required = False
    parser.add_argument("--text", metavar="WORDS", help="search a sealed index by words, in place of QUERY")
    parser.add_argument("-k", type=int, default=10, help="how many results (default: 10)")
    parser.add_argument("--rerank", action="store_true", help="rank by diffusion over the images' neighbours")
    parser.add_argument("--json", action="store_true", help='print a list of {"id", "score"}, best first')
    parser.add_argument("--key", type=Path, help="the owner's key or a share file, to decrypt the results")
    parser.add_argument("--save", type=Path, metavar="DIR", help="write the results' originals here")
    parser.add_argument("--overwrite", action="store_true", help="let --save replace different files")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a page of the results")
    add_index_arguments(parser)
    add_filter_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from evit_base.text import printable
    from evit_jax.cipher.keys import load_key
    from evit_jax.client.results import open_results
    from evit_jax.client.sealed.index import SealedIndex
    from evit_jax.client.search import open_index, read_query
    from evit_jax.search.protocol import check_k

    check_k(args.k)
    check_outputs(args, args.index, inputs=[args.query])
    if (args.query is None) == (args.text is None):
        raise EvitError("give one thing to search for: a photo, or --text WORDS")
    where, options = filter_of(args), index_options(args)
    options["sealed"] |= args.text is not None or where is not None
    if options["sealed"] and args.keyless:
        raise EvitError("only a sealed index knows words, dates and paths: leave --keyless out")
    query = (args.query.name, read_query(args.query)) if args.query else (args.text, b"")
    key = load_key(args.key) if args.key else None
    with open_index(args.index, key, rerank=args.rerank, **options) as index:
        for folder in index.cipher_folders if isinstance(index, SealedIndex) else ():
            check_outputs(args, folder, "cipher folder")
        if args.query:
            hits = index.by_photo(query[1], args.k, where, str(args.query))
        else:
            hits = index.by_words(args.text, args.k, where)
        if not hits:
            logger.info("no photo passes the filters" if where else "the index is empty")
        facts, failed = {}, False
        if isinstance(index, SealedIndex):
            facts, failed = {hit.id: index.describe(hit.id) for hit in hits}, _show(index, hits, args, query)
        elif key:
            outputs = {"save": args.save, "overwrite": args.overwrite, "html": args.html}
            opened = open_results(index, hits, key, query=query, **outputs)
            facts, failed = (
                {image: {"path": path} for image, path in opened.paths.items()},
                bool(opened.failed),
            )
    if args.json:
        print(json.dumps([hit._asdict() | facts.get(hit.id, {}) for hit in hits]))
    else:
        for image, score in hits:
            print(
                f"{score:.4f}",
                image,
                *([printable(facts[image]["path"])] if image in facts else []),
                sep="\t",
            )
    return int(failed)


def _show(
    index: "SealedIndex", hits: list["Hit"], args: argparse.Namespace, query: tuple[str, bytes]
) -> bool:
    """Writes what was asked for, and says whether any photo failed. The page needs no original."""
    from evit_jax.client.results import open_results, query_card, write_results_page

    cards = [index.card(hit.id) for hit in hits] if args.html else []
    if args.html:
        write_results_page(args.html, query_card(*query, index.key), hits, cards)
    for card in (damaged := [card for card in cards if card.error]):
        logger.error("%s: %s", card.path, card.error)
    saved = args.save and open_results(index, hits, index.key, save=args.save, overwrite=args.overwrite)
    return bool(damaged or (saved and saved.failed))
