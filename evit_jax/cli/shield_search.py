"""`evit shield search`, and how the shield's steps read embeddings and show matches."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from evit_base.text import printable
from evit_jax.cli.index_arguments import check_outputs, place_options
from evit_jax.errors import EvitError

if TYPE_CHECKING:
    from evit_jax.shield.hosts import Host
    from evit_jax.shield.keys import OwnerKeys
    from evit_jax.shield.legend import Legend
    from evit_jax.shield.scores import Answer
    from evit_jax.shield.vectors import Vectors


def is_index(source: str) -> bool:
    """Whether it can only be meant as a sealed index."""
    return source.lower().startswith(("http://", "https://")) or os.path.isdir(source)


def embeddings_of(args: argparse.Namespace, source: str | None = None) -> "Path | Vectors":
    """The file that `source` or else EMBEDDINGS names, or the vectors of that sealed index."""
    source = args.embeddings if source is None else source
    if not is_index(source):
        return Path(source)
    from evit_jax.cipher.keys import load_key
    from evit_jax.shield.sources import sealed_vectors

    return sealed_vectors(source, load_key(args.key) if args.key else None, **place_options(args))


def search(args: argparse.Namespace) -> int:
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
    if args.text is None and (is_index(args.embeddings) or Path(args.embeddings).suffix.lower() in SUFFIXES):
        if args.save or args.html or args.model:
            raise EvitError("--save, --html and --model are for a search by a photo or words: leave them out")
        vectors = load_vectors(embeddings_of(args))
    check_outputs(args, args.url, "gallery")
    keys = load_keys(args.keys)
    with open_host(args.url, keys, token=client_token(args.token_file), ca_file=args.ca_file) as host:
        if vectors is None:
            return _search_photos(args, host, keys)
        show(ask(host, vectors, keys, args.k), args.json, host.legend)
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
    show([Answer(query[0], [Match(*hit) for hit in hits])], args.json, host.legend)
    return int(failed)


def show(answers: Sequence["Answer"], as_json: bool, legend: "Legend | None" = None) -> None:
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
