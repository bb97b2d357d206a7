"""The commands that make keys and cipher files, and that check, open or share them."""

import json
import logging
import os
import sys
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Any

from evit_base.errors import EvitError
from evit_jax.cli.arguments import (
    ANY_KEY,
    EXCLUDE,
    JOBS,
    JSON,
    MEANINGS,
    MISTAKE_STATUS,
    OWNER_KEY,
    SHARD,
    Arg,
    Args,
    OneOf,
    command,
    given,
    meanings_in,
    shard_in,
    values,
)
from evit_jax.jpeg.header import ALL_SCHEMES

if TYPE_CHECKING:
    from evit_jax.client.rekey import RekeyReport

logger = logging.getLogger(__name__)

CIPHER = Arg("CIPHER", "a cipher folder, or one cipher file", type=Path)
ALL_FILES = Arg(
    "--all-files", "treat a dataset's files as ordinary files, and do not look for photos in them"
)


@command(
    Arg("KEY", "the file to write, which must not exist", type=Path),
    Arg("--passphrase", "protect the key with a passphrase, typed at the terminal or set in EVIT_PASSPHRASE"),
)
def evit_keygen(args: Args) -> None:
    """Make a new key file.

    Keep a copy somewhere safe: without it, nothing that it encrypted can be recovered.
    """
    from evit_jax.cipher.keys import ask_passphrase, check_new, generate_key

    check_new(args.key)
    key = generate_key(args.key, ask_passphrase(confirm=True) if args.passphrase else None)
    logger.info(
        "wrote key %s to %s; keep a copy, since nothing decrypts without it", key.fingerprint.hex(), args.key
    )


@command(
    Arg("SRC", "a photo, a folder, tar or Parquet files, or a TFDS dataset", type=Path),
    Arg("OUT", "the cipher folder", type=Path),
    OWNER_KEY,
    Arg(
        "--scheme",
        "sealed shows a server only the files' sizes. shuffled can be searched and trained on with no key, "
        "and shows which photos are alike. paper also shows outlines (default: the folder's own, or sealed)",
        choices=ALL_SCHEMES,
    ),
    Arg("--quality N", "a keyless file's JPEG quality, 1 to 100 (default: the folder's, or 100)", type=int),
    Arg("--keep-names", "use the photos' paths as their ids, which shows them to the server"),
    Arg("--search-only", "leave the originals out of keyless files, which are then no backup"),
    OneOf(
        Arg("--labels CSV|folders", "write OUT/labels.csv from a label file, or from the folders' names"),
        Arg("--no-labels", "leave a dataset's own labels and splits out"),
    ),
    Arg("--split-column NAME", "the one split column to keep, or none (default: all that are found)"),
    MEANINGS,
    Arg(
        "--views N",
        "add N cropped or rescaled keyless copies of each photo, for training",
        type=int,
        default=0,
    ),
    SHARD,
    Arg(
        "--overwrite",
        "store edited photos, or change the scheme or quality; the trash keeps what would be lost",
    ),
    ALL_FILES,
    EXCLUDE,
    Arg("--prune", "list the cipher files whose photos are no longer in SRC"),
    Arg("--yes", "with --prune, move those to the cipher folder's trash"),
    JOBS,
    MISTAKE_STATUS,
)
def evit_encrypt(args: Args) -> int:
    """Encrypt a file, a folder or a dataset into a folder of cipher files.

    Training needs --scheme shuffled. A folder keeps its scheme and quality, and a second run skips the files
    that are done. Thumbnail caches are left out.
    """
    from evit_jax.cipher.batch import Workers, encrypt_tree

    shard, workers = shard_in(args), Workers(args.jobs, processes=True)
    return 0 if encrypt_tree(**encrypt_arguments(args), shard=shard, workers=workers).ok else 1


def encrypt_arguments(args: Args) -> dict[str, Any]:
    """What every shard gives `encrypt_tree`."""
    from evit_jax.cipher.batch import Options
    from evit_jax.cipher.keys import load_owner_key

    options = Options(
        args.scheme, args.quality, args.keep_names, args.search_only, args.views, args.overwrite
    )
    key = load_owner_key(args.key)
    if args.key.resolve().is_relative_to(args.out.resolve()):
        logger.warning("warning: the key lies inside %s: never upload it", args.out)
    named = values(args, "src", "out", "labels", "exclude", "all_files", "prune", "yes")
    return dict(named, key=key, options=options, own_labels=not args.no_labels, meanings=meanings_in(args))


@command(
    CIPHER,
    Arg("OUT", "the folder to restore into, where each file gets its old path", type=Path),
    ANY_KEY,
    Arg("--overwrite", "replace files in OUT that differ"),
    JOBS,
)
def evit_decrypt(args: Args) -> int:
    """Restore the original files from cipher files.

    Only your own account can read the files that it writes.
    """
    from evit_jax.cipher.batch import Workers, decrypt_tree
    from evit_jax.cipher.keys import load_key

    workers = Workers(args.jobs, processes=True)
    report = decrypt_tree(
        args.cipher, args.out, load_key(args.key), overwrite=args.overwrite, workers=workers
    )
    return 0 if report.ok else 1


@command(
    CIPHER,
    ANY_KEY,
    Arg("--source SRC", "the photos or dataset that were encrypted, to compare with", type=Path),
    ALL_FILES,
    EXCLUDE,
    JOBS,
)
def evit_verify(args: Args) -> int:
    """Check that every cipher file is whole and authentic, without writing anything.

    With --source, it also fails for each file that is not backed up: one that is missing, has changed, or was
    encrypted with --search-only.
    """
    from evit_base.workers import Workers
    from evit_jax.cipher.decryption import verify_tree
    from evit_jax.cipher.keys import load_key

    workers, options = Workers(args.jobs, processes=True), values(args, "exclude", "all_files")
    return 0 if verify_tree(args.cipher, load_key(args.key), args.source, workers, **options).ok else 1


@command(CIPHER, ANY_KEY)
def evit_list(args: Args) -> int:
    """Print each cipher file's id and its photo's path, as CSV."""
    from evit_base.workers import Workers
    from evit_jax.cipher.decryption import list_photos
    from evit_jax.cipher.keys import load_key
    from input_pipeline.tables import write_table

    paths, report = list_photos(args.cipher, load_key(args.key), Workers(processes=True))
    if paths or report.ok:
        write_table(sys.stdout.buffer, {"id": paths, "path": paths.values()})
        sys.stdout.flush()
    if report.ok:
        return 0
    report.log()
    return 1


@command(Arg("FILE", "a cipher file", type=Path), JSON)
def evit_inspect(args: Args) -> None:
    """Show what anyone can read from a cipher file without a key."""
    from evit_jax.jpeg.folder import inspect_file

    facts = inspect_file(args.file)
    if args.json:
        print(json.dumps(facts))
        return
    for name, value in facts.items():
        print(f"{name.replace('_', ' '):<23}{('no', 'yes')[value] if isinstance(value, bool) else value}")


@command(
    CIPHER,
    Arg("[ID]", "a photo's id, or its path as evit list shows it", dest="names", nargs="+", default=[]),
    OWNER_KEY,
    Arg("-o --out OUT", "the share file to write, which must not exist", required=True, type=Path),
    Arg(
        "--from CSV", "also share the photos in this table's id, path or file column", dest="table", type=Path
    ),
)
def evit_share(args: Args) -> None:
    """Write a key file that opens chosen photos and no others.

    Its holder passes it as --key to decrypt or search. It opens each photo whole, with its EXIF data and
    path, and cannot be revoked.
    """
    from evit_jax.cipher.decryption import share_images
    from evit_jax.cipher.keys import check_new, load_owner_key, save_key
    from evit_jax.cipher.report import counted
    from input_pipeline.tables import read_table

    check_new(args.out)
    columns = "id", "path", "file"
    table = read_table(args.table, [columns]) if args.table else {}
    names = args.names + next((table[column] for column in columns if column in table), [])
    shared = share_images(args.cipher, load_owner_key(args.key), names)
    save_key(shared, args.out)
    logger.info(
        "wrote the keys of %s to %s; they cannot be revoked", counted(len(shared.keys), "image"), args.out
    )


@command(
    Arg("CIPHER", "the cipher folder, or a server's folder"),
    Arg("NEW", "a new folder, for the files under the new key"),
    Arg("--key KEY", "the old key file", required=True, type=Path),
    Arg(
        "--new-key KEY",
        "the new one, whose passphrase may be in EVIT_NEW_PASSPHRASE",
        required=True,
        type=Path,
    ),
    Arg("--index INDEX", "the sealed index of CIPHER, which is carried over without embedding again"),
    Arg("--new-index INDEX", "a new folder for that index (default: NEW.index)"),
    Arg("--names FILE", "your label file or dataset, so that classes keep their names", type=Path),
    Arg("--delete", "with --yes, delete the old files and index once all the new ones are verified"),
    Arg("--yes", "confirm --delete"),
    JOBS,
)
def evit_rekey(args: Args) -> int:
    """Change the key of a cipher folder, its trash and its sealed index.

    It needs no originals, writes nothing unencrypted, and verifies every new file. A second run resumes. The
    old folder stays unless you pass --delete --yes.
    """
    from evit_base.workers import Workers
    from evit_jax.cipher.keys import load_owner_key
    from evit_jax.cipher.label_file import read_names
    from evit_jax.client.rekey import rekey

    if args.yes and not args.delete:
        raise EvitError("--yes only confirms --delete: give both, or neither")
    key = load_owner_key(args.key)
    new_key = load_owner_key(args.new_key, os.environ.get("EVIT_NEW_PASSPHRASE"))
    report = rekey(
        *(args.cipher, args.new, key, new_key),
        index=args.index,
        new_index=args.new_index,
        names=read_names(args.names) if args.names else (),
        delete=args.delete and args.yes,
        workers=Workers(args.jobs, processes=True),
    )
    if report.deleted:
        logger.info("deleted the old files of %s%s", args.cipher, f", and {args.index}" if args.index else "")
    elif args.delete:
        cause = "it needs --yes" if report.ok else "some files failed"
        logger.warning("--delete has deleted nothing, since %s", cause)
    if report.remaining:
        logger.info("still under the old key: %s", "; ".join(report.remaining))
    logger.info("next:\n  %s", "\n  ".join(_steps_after_rekey(args, report)))
    return 0 if report.ok else 1


def _steps_after_rekey(args: Args, report: "RekeyReport") -> list[str]:
    if not report.ok:
        return [
            "keep the old key; restore each failed file, as evit pull does, or move it out; then run again"
        ]
    new, index = quote(args.new), report.new_index and quote(str(report.new_index))
    steps = []
    if report.unindexed:
        update = f"evit index {new} {index} --key {quote(str(args.new_key))}"
        steps.append(f"the old index lacked {report.unindexed:,} of the files, so add those: {update}")
    if not report.deleted:
        steps.append("to delete the old files here, and --index, run again with --delete --yes")
    with_index = f" --index {index} --new-index" if index else ""
    return [
        *steps,
        f"each server has the old files until: evit push {new} URL --delete --yes{with_index}",
        "and those in its trash until: evit trash INDEX --empty --yes, on its folder or with a token",
        "share files open only the old files: make new ones with evit share",
        "features, embeddings and keyless indexes have the old ids: make them again",
        "keep the old key for as long as you need any copy that is still under it",
    ]


@command(
    Arg("PHOTOS", "a folder of plain photos, or one photo"),
    Arg("-o --out PAGE", "the HTML page to write (default: audit.html)", default="audit.html"),
    Arg("--json", "also print every figure as JSON"),
    Arg("--labels CSV|folders", "the photos' classes (default: each photo's subfolder)"),
    MEANINGS,
    Arg("--limit N", "use at most this many photos (default: 2000)", type=int),
    EXCLUDE,
    Arg("--quality N", "the JPEG quality, as for evit encrypt", type=int),
    Arg("--steps N", "training steps for the attack that undoes the shuffle (default: 300)", type=int),
    Arg("--puzzles N", "how many photos that attack tries to put back together (default: 20)", type=int),
    Arg("--seed N", "fixes the sample, the key and the training (default: 0)", type=int),
)
def evit_audit(args: Args) -> int:
    """Measure what the cipher hides and what it leaks, on your own photos.

    It encrypts them in memory under each scheme, attacks the results as a server could, writes an HTML page
    and prints a verdict. Sealed files are attacked by their sizes alone.
    """
    from evit_jax.audit.audit import audit, verdict_text
    from evit_jax.audit.page import check_page_path, write_audit_page

    check_page_path(args.out)
    options = given(args, "labels", "limit", "quality", "steps", "puzzles", "seed", "exclude")
    result = audit(args.photos, meanings=meanings_in(args), **options)
    write_audit_page(result, args.out)
    if args.json:
        print(json.dumps(result.figures, indent=2), flush=True)
    logger.info("%s; wrote %s, which shows plain photos", result.report.summary(), args.out)
    print(verdict_text(result.figures["verdict"]), file=sys.stderr if args.json else sys.stdout)
    return 0 if result.report.ok else 1


COMMANDS = (
    evit_keygen,
    evit_encrypt,
    evit_decrypt,
    evit_verify,
    evit_list,
    evit_inspect,
    evit_share,
    evit_rekey,
    evit_audit,
)
