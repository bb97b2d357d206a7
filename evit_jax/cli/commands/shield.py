"""Protect embeddings or a sealed index, and search them while they stay encrypted.

The owner runs keygen, enroll and search, or query and reveal. The host runs match, and holds no secret.
"""

import argparse
import json
import logging
from typing import Any

from evit_jax.cli.label_arguments import meanings_in
from evit_jax.cli.shield_arguments import add_steps
from evit_jax.cli.shield_search import embeddings_of, is_index, search, show
from evit_jax.errors import EvitError, require_extra

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_steps(parser)


def run(args: argparse.Namespace) -> int | None:
    require_extra("shield", "tenseal", *(("sklearn", "matplotlib") if args.step == "evaluate" else ()))
    steps = (_compress, _keygen, _enroll, _remove, _query, _match, _reveal, _search, _hash, _evaluate)
    return next(step for step in steps if step.__name__ == f"_{args.step}")(args)


def _compress(args: argparse.Namespace) -> None:
    from evit_jax.shield.transforms import compress

    options = _given(args, "labels", "projection", "dim", "identity_column", "seed")
    _check_plain(args)
    projection = compress(embeddings_of(args), args.out, meanings=meanings_in(args), **options)
    logger.info("wrote %s; compress queries alike with --projection %s", args.out, projection)


def _keygen(args: argparse.Namespace) -> None:
    from evit_jax.shield.keys import generate_keys
    from evit_jax.shield.polyprotect import HashSettings

    given = _given(args, "window", "coefficient_range", "overlap")
    settings = (
        HashSettings(**{"overlap": given.get("window", HashSettings.window) - 1} | given) if given else None
    )
    sample = None if args.fit is None else embeddings_of(args, args.fit)
    fingerprint = generate_keys(args.folder, args.polyprotect, settings, sample)
    logger.info(
        "made the key %s: back up %s, and give the host only %s",
        fingerprint,
        args.folder / "secret",
        args.folder / "public",
    )


def _enroll(args: argparse.Namespace) -> None:
    from evit_jax.shield.enrolment import enroll

    options = _given(args, "replace", "prefix", "dim", "prune")
    done = enroll(embeddings_of(args), args.gallery, args.keys, **options)
    logger.info("added %d, replaced %d, found %d already there; the gallery holds %d", *done)


def _remove(args: argparse.Namespace) -> None:
    from evit_jax.shield.enrolment import remove

    logger.info("the gallery now holds %d", remove(args.gallery, args.ids, args.keys))


def _query(args: argparse.Namespace) -> None:
    from evit_jax.shield.queries import encrypt_queries

    embeddings = embeddings_of(args)
    if args.gallery:
        from evit_jax.search.protocol import client_token
        from evit_jax.shield.hosts import open_host
        from evit_jax.shield.keys import load_keys
        from evit_jax.shield.vectors import load_vectors

        token = client_token(args.token_file)
        with open_host(args.gallery, load_keys(args.keys), token=token, ca_file=args.ca_file) as host:
            embeddings = host.legend.compress(load_vectors(embeddings))
    logger.info("encrypted %d to %s", encrypt_queries(embeddings, args.out, args.keys), args.out)


def _match(args: argparse.Namespace) -> None:
    from evit_jax.shield.matching import match

    logger.info("scored %d to %s", match(args.gallery, args.queries, args.out, args.public), args.out)


def _reveal(args: argparse.Namespace) -> None:
    from evit_jax.shield.scores import reveal

    show(reveal(args.scores, args.keys, args.k), args.json)


def _search(args: argparse.Namespace) -> int:
    return search(args)


def _hash(args: argparse.Namespace) -> None:
    from evit_jax.shield.transforms import hash_embeddings

    _check_plain(args)
    logger.info("hashed %d to %s", hash_embeddings(embeddings_of(args), args.out, args.keys), args.out)


def _evaluate(args: argparse.Namespace) -> None:
    from evit_jax.shield.study.comparison import evaluate
    from evit_jax.shield.study.report import check_report, summary, write_report
    from evit_jax.shield.study.settings import Settings

    names = ("identity_column", "attributes", "dim", "window", "coefficient_range", "epsilon", "rows", "seed")
    settings = Settings(sweeps=not args.no_sweeps, **_given(args, *names, "encrypted_queries"))
    check_report(args.out)
    results = evaluate(embeddings_of(args), args.labels, settings, meanings_in(args))
    page = write_report(results, args.out)
    print(json.dumps(results) if args.json else summary(results))
    logger.info("the tables and plots are in %s", page)


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _check_plain(args: argparse.Namespace) -> None:
    if is_index(args.embeddings) and not args.plain:
        raise EvitError(
            f"{args.step} would write a sealed index's vectors unencrypted: give the index to evit shield "
            "enroll, whose --dim compresses in memory, or pass --plain if you want that file"
        )
