"""The commands of the photo archive: index it, search it, serve it, and keep a server's copy in step."""

import json
import logging
import re
import shlex
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evit_base.errors import EvitError, printable, require_extra
from evit_base.outputs import check_page, check_writable
from evit_jax.cli.arguments import ANY_KEY, OWNER_KEY, Arg, Args, Group, OneOf, command, given, values
from evit_jax.cli.embeddings import MODELS

if TYPE_CHECKING:
    from evit_jax.client.sealed.index import Filter, SealedIndex
    from evit_jax.search.protocol import Hit

logger = logging.getLogger(__name__)

INDEX = Arg("INDEX", "an index's folder, or a server's URL")
URL = Arg("URL", "the server, such as http://127.0.0.1:8000")
CONNECTION = (
    Arg("--token-file FILE", "a file with the server's token (default: the token in EVIT_TOKEN)", type=Path),
    Arg("--ca-file PEM", "trust this TLS certificate", type=Path),
)
TRANSFER = (
    Arg("--jobs N", "how many files to transfer at once (default: 4)", type=int, default=4),
    Arg("--retries N", "how often to retry each request (default: 7)", type=int, default=7),
)
NEW_INDEX = Arg("--new-index", "accept a sealed index that did not grow from the last one seen")
OPENING = (
    Arg("--model MODEL", "the index's model; an index that was made with another is refused"),
    *CONNECTION,
    NEW_INDEX,
    Arg(
        "--allow-paper", "let a server ask for a query in the paper scheme, which shows the photo's outlines"
    ),
    OneOf(
        Arg("--sealed", "use a sealed index or fail, and never send a keyless query"),
        Arg("--keyless", "send a keyless query to any server, though it leaks the photo"),
    ),
)
FILTERS = Group(
    "filters, for a sealed index",
    Arg("--since DATE", "only photos from this year, month or day on, such as 2024-06"),
    Arg("--until DATE", "only photos up to the end of this year, month or day"),
    Arg("--path FOLDER|GLOB", "only photos in this folder of the archive, or whose paths match"),
)
OUTPUTS = (
    Arg("--save DIR", "decrypt the results' originals into this folder", type=Path),
    Arg("--overwrite", "let --save replace files that differ"),
    Arg("--html FILE", "write an HTML page of the results", type=Path),
)


def connection_in(args: Args) -> dict[str, Any]:
    """The keywords of any function that reaches a server."""
    from evit_jax.search.protocol import client_token

    return {"token": client_token(args.token_file), "ca_file": args.ca_file}


def _opening_in(args: Args) -> dict[str, Any]:
    return connection_in(args) | values(args, "new_index", "model", "allow_paper", "sealed", "keyless")


def _filter_in(args: Args) -> "Filter | None":
    if not (args.since or args.until or args.path):
        return None
    from evit_jax.client.sealed.index import Filter

    return Filter(args.since, args.until, args.path)


def check_outputs(
    args: Args, folder: str | Path, kind: str = "index", inputs: Iterable[Path | None] = ()
) -> None:
    """Refuses a --save or an --html that could not be written, or would put photos inside `folder`."""
    if (args.save or args.html) and not args.key:
        raise EvitError("--save and --html decrypt the results: give --key too")
    if args.save and args.save.is_file():
        raise EvitError(f"{args.save} is a file: give --save a folder")
    if args.save:
        check_writable(args.save)
    if args.html:
        check_page(args.html, filter(None, (args.key, *inputs)))
    if args.save and args.html and args.save.resolve().is_relative_to(args.html.resolve()):
        raise EvitError(f"--save needs {args.html} as a folder: give --html another name")
    for output in filter(None, (args.save, args.html)):
        if re.match(r"(gs|s3|https?):/", str(output)):
            raise EvitError(
                "--save and --html write plain photos, so only on this machine: give a local path"
            )
        if output.resolve().is_relative_to(Path(folder).resolve()):
            raise EvitError(
                f"{output} is inside the {kind}, which is meant to hold no plain photo: put it elsewhere"
            )


@command(
    Arg("CIPHER", "a cipher folder, one cipher file, or an index"),
    Arg("INDEX", "the index's folder, which is made if there is none"),
    Arg("--model MODEL", f"{MODELS}. With --key, siglip (the default), dinov2 or a folder with one of those"),
    Arg("--key KEY", "the owner's key file, to make a sealed index", type=Path),
    Arg("--dim N", "for a new index, a shorter embedding size that the model was trained for", type=int),
    Arg("--copy", "keep copies of the cipher files in the index, and repair damaged copies"),
    Arg("--prune", "remove every photo that is not in CIPHER, even those that were uploaded"),
    Arg("--overwrite", "in a conflict, take CIPHER's file and move the index's to its trash"),
    NEW_INDEX,
)
def evit_index(args: Args) -> int:
    """Build or update a search index from cipher files.

    With no key it makes a keyless index, which holds its own model. With --key it makes a sealed index, from
    the decrypted photos and a pretrained model. A second run embeds only what is new or changed, and removes
    the photos whose files have gone. To move a keyless index to another model, even while it is served, run
    evit index INDEX INDEX --model MODEL.
    """
    tally = _index_sealed(args) if args.key else _index_keyless(args)
    counts = [f"{count} {name}" for name, count in tally.items() if count or name == "added"]
    logger.info("%s: %s", args.index, ", ".join(counts))
    return 1 if tally["failed"] else 0


def _index_sealed(args: Args) -> dict[str, int]:
    from evit_jax.cipher.keys import load_key
    from evit_jax.client.sealed.update import update_sealed_index

    if args.dim is not None or args.copy or args.overwrite:
        raise EvitError("--dim, --copy and --overwrite are for a keyless index: leave them out, or --key")
    key, options = load_key(args.key), values(args, "prune", "new_index")
    return vars(update_sealed_index(args.cipher, args.index, key, args.model, **options))


def _index_keyless(args: Args) -> dict[str, int]:
    from evit_jax.search.store import is_sealed_index

    if is_sealed_index(args.index):
        raise EvitError(f"{args.index} is a sealed index: give the owner's key as --key")

    from evit_jax.search.update import update_index

    options = values(args, "dim", "copy", "prune", "overwrite")
    return vars(update_index(args.cipher, args.index, args.model, **options))


@command(
    INDEX,
    Arg("[QUERY]", "a photo or a cipher file", type=Path),
    Arg("--text WORDS", "search a sealed index by words, in place of QUERY"),
    Arg("-k N", "how many results to give (default: 10)", type=int, default=10),
    Arg("--rerank", "re-rank by diffusion over the photos' nearest neighbours"),
    Arg("--json", 'print a list of {"id", "score"}, best first'),
    Arg("--key KEY", "the owner's key file or a share file, to decrypt the results", type=Path),
    *OUTPUTS,
    *OPENING,
    FILTERS,
)
def evit_search(args: Args) -> int:
    """Find the photos that are most like a photo, or that match some words.

    A sealed index is opened with --key and ranked on this machine, which the query never leaves. For a
    keyless index, the query is encrypted under a key that is used only once, and --key decrypts the results.
    """
    from evit_jax.cipher.keys import load_key
    from evit_jax.client.results import open_results
    from evit_jax.client.sealed.index import SealedIndex
    from evit_jax.client.search import open_index, read_query
    from evit_jax.search.protocol import check_k

    check_k(args.k)
    check_outputs(args, args.index, inputs=[args.query])
    if (args.query is None) == (args.text is None):
        raise EvitError("give one thing to search for: a photo, or --text WORDS")
    where, options = _filter_in(args), _opening_in(args)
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
            facts, failed = {hit.id: index.describe(hit.id) for hit in hits}, _write(index, hits, args, query)
        elif key:
            outputs = values(args, "save", "overwrite", "html")
            opened = open_results(index, hits, key, query=query, **outputs)
            facts = {image: {"path": path} for image, path in opened.paths.items()}
            failed = bool(opened.failed)
    if args.json:
        print(json.dumps([hit._asdict() | facts.get(hit.id, {}) for hit in hits]))
    else:
        for image, score in hits:
            paths = [printable(facts[image]["path"])] if image in facts else []
            print(f"{score:.4f}", image, *paths, sep="\t")
    return int(failed)


def _write(index: "SealedIndex", hits: list["Hit"], args: Args, query: tuple[str, bytes]) -> bool:
    """Writes what was asked for, and says whether any photo failed. The page needs no original."""
    from evit_jax.client.results import open_results, query_card, write_results_page

    cards = [index.card(hit.id) for hit in hits] if args.html else []
    if args.html:
        write_results_page(args.html, query_card(*query, index.key), hits, cards)
    for card in (damaged := [card for card in cards if card.error]):
        logger.error("%s: %s", card.path, card.error)
    saved = args.save and open_results(index, hits, index.key, save=args.save, overwrite=args.overwrite)
    return bool(damaged or (saved and saved.failed))


@command(
    INDEX,
    ANY_KEY,
    Arg("--port N", "the port to listen on (default: any free one)", type=int, default=0),
    *OPENING,
)
def evit_browse(args: Args) -> None:
    """Search an index in your browser, by words or by a photo.

    It prints a link to a page on this machine. Since it holds the key, it listens on loopback only, and the
    link has a secret in it that lasts until the command ends. A share file opens only a keyless index.
    """
    require_extra("server", "fastapi", "uvicorn")
    from evit_jax.cipher.keys import load_key
    from evit_jax.client.browse.listen import browse

    browse(args.index, load_key(args.key), args.port, on_ready=_announce, **_opening_in(args))


def _announce(link: str) -> None:
    logger.info("open this link, and keep it to yourself; Ctrl-C ends it")
    print(link, flush=True)


@command(
    INDEX,
    OWNER_KEY,
    Arg("--threshold SCORE", "how alike two copies must be, up to 1 (default: 0.985)", type=float),
    Arg("--json", 'print a list of groups, each a list of {"id", "path", "date"}'),
    *CONNECTION,
    NEW_INDEX,
    FILTERS,
)
def evit_duplicates(args: Args) -> None:
    """Find the photos in a sealed index that are copies of each other.

    It prints each group's paths, with an empty line between groups, and deletes nothing.
    """
    from evit_jax.cipher.keys import load_key
    from evit_jax.cipher.report import counted
    from evit_jax.client.sealed.index import THRESHOLD, open_sealed

    where, threshold = _filter_in(args), THRESHOLD if args.threshold is None else args.threshold
    with open_sealed(
        args.index, load_key(args.key), new_index=args.new_index, **connection_in(args)
    ) as index:
        groups = [[index.describe(image) for image in group] for group in index.duplicates(threshold, where)]
    if args.json:
        print(json.dumps(groups))
    elif groups:
        print("\n\n".join("\n".join(printable(photo["path"]) for photo in group) for group in groups))
    logger.info("%s of copies among %s", counted(len(groups), "group"), counted(len(index.ids), "photo"))


@command(
    Arg("INDEX", "the index's folder, which is made if there is none", type=Path),
    Arg("--host HOST", "the address to listen on (default: 127.0.0.1)", default="127.0.0.1"),
    Arg("--port N", "the port, or 0 for any free one (default: 8000)", type=int, default=8000),
    Arg("--model MODEL", f"for a new index, {MODELS}"),
    Arg("--change-model", "if the index has another model, first move it to --model"),
    Arg("--quiet", "do not log requests"),
    Arg("--token-file FILE", "one token a line, then read-only or read-write (the default)", type=Path),
    Arg("--tls-cert PEM", "serve HTTPS with this certificate", type=Path),
    Arg("--tls-key PEM", "the certificate's private key", type=Path),
    Arg("--max-body BYTES", "the largest request to accept (default: the largest cipher file)", type=int),
    Arg("--rerank", "re-rank every search that does not opt out"),
    Arg("--shield GALLERY", "also host this gallery, from evit shield enroll", type=Path),
    Arg("--shield-public FILE", "that gallery's public keys", type=Path),
)
def evit_serve(args: Args) -> None:
    """Serve an index over HTTP, to store cipher files and answer encrypted queries.

    It never sees a key. On loopback it needs no token, but without one it erases nothing. On any other
    address it needs --token-file or EVIT_TOKEN.
    """
    require_extra("server", "fastapi", "uvicorn")
    if bool(args.shield) != bool(args.shield_public):
        raise EvitError("a shielded gallery needs both --shield GALLERY and --shield-public FILE")
    extend = None
    if args.shield:
        require_extra("shield", "tenseal")
        from evit_jax.shield.matching import mount

        extend = partial(mount, gallery=args.shield, public=args.shield_public)

    from evit_jax.search.protocol import server_tokens
    from evit_jax.search.server import serve

    serve(
        args.index,
        tokens=server_tokens(args.token_file),
        certificate=args.tls_cert,
        certificate_key=args.tls_key,
        extend=extend,
        log_requests=not args.quiet,
        **given(args, "host", "port", "model", "max_body", "rerank", "change_model"),
    )


@command(
    Arg("CIPHER", "a cipher folder, or one cipher file"),
    URL,
    Arg("--index INDEX", "also send this sealed index, from evit index --key", type=Path),
    Arg("--new-index", "let it replace a sealed index that it did not grow from"),
    Arg("--ignore-existing", "never replace a file that the server has under the same id"),
    Arg("--overwrite", "in a conflict, send this folder's file and move the server's to its trash"),
    Arg("--quick", "do not read the files that the server already has, and so miss changed bytes"),
    Arg("--delete", "list the files that this folder once sent and no longer has"),
    Arg("--yes", "with --delete, move those to the server's trash"),
    *CONNECTION,
    *TRANSFER,
)
def evit_push(args: Args) -> int:
    """Bring a server up to date with a cipher folder, and repair its damaged copies.

    An edit replaces the version that this folder last sent or fetched. A conflict is reported, and neither
    copy is changed. A second run resumes. Labels are sent encrypted, and the copies that encrypt --views made
    are not sent. A token must be a read-write one.
    """
    from evit_jax.client.push import push

    options = values(args, "index", "new_index", "overwrite", "quick", "delete", "yes", "jobs", "retries")
    report = push(args.cipher, args.url, replace=not args.ignore_existing, **options, **connection_in(args))
    logger.info("%s", report.summary("uploaded", "there"))
    if args.index:
        gaps = ", but it may name files that were not sent" if report.failed or args.ignore_existing else ""
        logger.info("the sealed index is in place (new parts: %d)%s", report.parts, gaps)
    return 1 if report.failed else 0


@command(
    URL,
    Arg("CIPHER", "the cipher folder, which is made if there is none"),
    Arg("--index INDEX", "also fetch the server's sealed index, into this folder"),
    NEW_INDEX,
    Arg("--overwrite", "in a conflict, take the server's file and move this folder's to its trash"),
    Arg("--delete", "with --yes, move the files that the server has deleted to the trash"),
    Arg("--yes", "confirm --delete"),
    Arg("--key KEY", "the owner's key file, to name any missing files and to decrypt the labels", type=Path),
    *CONNECTION,
    *TRANSFER,
)
def evit_pull(args: Args) -> int:
    """Fetch a server's cipher files, to restore an archive or to repair one.

    Each file is checked against the server's checksum, and the whole set against its sealed index, if it has
    one. A conflict is reported, and neither copy is changed. A second run resumes. Afterwards, evit decrypt
    gives the photos back.
    """
    from evit_jax.cipher.keys import load_owner_key
    from evit_jax.client.pull import pull

    key = load_owner_key(args.key) if args.key else None
    options = values(args, "index", "new_index", "overwrite", "delete", "yes", "jobs", "retries")
    report = pull(args.url, args.cipher, key=key, **options, **connection_in(args))
    logger.info("%s", report.summary("fetched", "here"))
    if args.index:
        logger.info("the sealed index is in %s (new parts: %d)", args.index, report.parts)
        update = shlex.join(["evit", "index", args.cipher, args.index, "--key", "KEY"])
        logger.info("to check it, and tell it where its files now are, run: %s", update)
    return 1 if report.failed else 0


@command(
    Arg("PLACE", "a cipher folder, an index's folder, or a server's URL"),
    Arg("--save FOLDER", "copy the files there, each as NAME/ID", type=Path),
    Arg("--empty", "with --yes, delete them for good"),
    Arg("--yes", "confirm --empty"),
    *CONNECTION,
)
def evit_trash(args: Args) -> int:
    """List, save or empty the trash of a cipher folder, an index or a server.

    Replaced, pruned and deleted files wait in a trash until it is emptied. To get one back, use --save, and
    give that folder to evit list and evit decrypt. A server's token must be a read-write one.
    """
    from evit_jax.client.trash import open_trash, save_trash

    if args.yes and not args.empty:
        raise EvitError("--yes only confirms --empty: give both, or neither")
    if args.save and args.empty:
        raise EvitError("--save and --empty are two runs: verify what was saved before you empty the trash")
    if args.save and args.save.resolve().is_relative_to(Path(args.place).resolve()):
        raise EvitError(
            f"{args.save} is inside {args.place}, where its files would count again: go beside it"
        )
    with open_trash(args.place, **connection_in(args)) as trash:
        if args.yes:
            logger.info("%d deleted for good", trash.empty_trash())
            return 0
        if args.save:
            saved, failed = save_trash(trash, args.save)
            logger.info("%d saved in %s%s", saved, args.save, f", {failed} failed" if failed else "")
            return 1 if failed else 0
        items = sorted(trash.trashed(), key=lambda item: (item.time, item.id))
    for item in items:
        print(printable(item.time), item.size, printable(f"{item.name}/{item.id}"), sep="\t")
    size = sum(item.size or 0 for item in items) / 1e6
    cure = ": run again with --yes to delete them for good" if args.empty and items else ""
    logger.info("%d in the trash, %.1f MB%s", len(items), size, cure)
    return 0


COMMANDS = (
    evit_index,
    evit_search,
    evit_browse,
    evit_duplicates,
    evit_serve,
    evit_push,
    evit_pull,
    evit_trash,
)
