"""The models that have names: where each is published, its checksums, and its download."""

import hashlib
import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from evit_base.errors import EvitError, Unreachable, require_extra
from evit_base.locations import cache_folder
from evit_base.outputs import atomic_file

logger = logging.getLogger(__name__)


LARGE_BYTES = 8 << 20


class Published(NamedTuple):
    """`checksums` has the SHA-256 of every file that is read."""

    repository: str
    commit: str
    megabytes: int
    checksums: dict[str, str]


PUBLISHED = {
    "siglip": Published(
        "google/siglip-base-patch16-224",
        "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
        813,
        {
            "config.json": "cd85b3d28829722820bcb89a2cfbb4160e55fd359249a3044da724166a8d9688",
            "model.safetensors": "2c63cb7d1f2e95ba501893cbb8faeb4ea9a3af295498d35097126228659c2af8",
            "preprocessor_config.json": "d11ccb80f15d358a11bdb070e92e2d889005874b7db15823d5f10d9b2533b14a",
            "spiece.model": "1e5036bed065526c3c212dfbe288752391797c4bb1a284aa18c9a0b23fcaf8ec",
        },
    ),
    "dinov2": Published(
        "facebook/dinov2-small",
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        88,
        {
            "config.json": "1809f83e3bdb1609a501a610ad4a742f4fd8ae44d72ca4aa0df52d1f2ac8628d",
            "model.safetensors": "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
            "preprocessor_config.json": "14e780d86fa1861f8751f868d7f45425b5feb55c38ca26f152ca5097ab30f828",
        },
    ),
}


def is_pretrained(model: object) -> bool:
    """Whether `model` is `siglip`, `dinov2`, or a folder with a publisher's `config.json`.

    A model that evit saved or is training is never one, whatever its folder is called.
    """
    if not isinstance(model, str | os.PathLike):
        return False
    name = os.fspath(model)
    if any(os.path.exists(Path(name, ours)) for ours in ("model.json", "model/model.json", "run.json")):
        return False
    return name in PUBLISHED or os.path.isfile(Path(name, "config.json"))


def cached_folder(name: str) -> Path | None:
    """The named model's folder in the hub client's cache, if all of it is there. It asks no server."""
    require_extra("pretrained", "huggingface_hub")
    from huggingface_hub import constants

    model = PUBLISHED[name]
    # The layout is documented. The client's own look-up would first import all that a download needs.
    repository = "--".join(["models", *model.repository.split("/")])
    folder = Path(constants.HF_HUB_CACHE, repository, "snapshots", model.commit)
    return folder if all((folder / file).is_file() for file in model.checksums) else None


def fetch(name: str) -> Path:
    """The folder of the named model, which is downloaded if need be, with every file checked."""
    folder = cached_folder(name) or _download(name)
    for file, expected in PUBLISHED[name].checksums.items():
        if checksum(folder / file) != expected:
            raise EvitError(
                f"{name}'s {file} does not have the published checksum: "
                f"delete {(folder / file).resolve()}, and it will be downloaded again"
            )
    return folder


def _download(name: str) -> Path:
    from huggingface_hub import constants, hf_hub_download

    model = PUBLISHED[name]
    logger.info(
        "downloading %s, %d MB, once, to %s", model.repository, model.megabytes, constants.HF_HUB_CACHE
    )
    try:
        paths = [hf_hub_download(model.repository, file, revision=model.commit) for file in model.checksums]
    except Exception as error:
        # What the client raises depends on its version, its HTTP library and its transfer protocol.
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise EvitError(
                f"{name} cannot be kept in {constants.HF_HUB_CACHE} ({error.strerror}): "
                f"set HF_HOME to a folder with room for {model.megabytes} MB"
            ) from error
        why = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else f"{constants.ENDPOINT} did not send it"
        raise Unreachable(
            f"{name} is not on this machine, and {why}: go online once, or copy here what "
            f"`hf download {model.repository} --revision {model.commit} --local-dir FOLDER` "
            "makes elsewhere, and give --model FOLDER"
        ) from error
    return Path(paths[0]).parent


def checksum(path: Path) -> str:
    """The SHA-256 of a file, in hexadecimal. That of a large file is remembered until the file changes."""
    with path.open("rb") as file:
        stat = os.fstat(file.fileno())
        if stat.st_size < LARGE_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()
        state = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
        note = cache_folder() / "checksums" / name
        with suppress(OSError):
            if found := re.fullmatch(f"{state} ([0-9a-f]{{64}})", note.read_text("latin-1")):
                return found[1]
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError), atomic_file(note, durable=False) as memory:
        memory.write(f"{state} {digest}".encode())
    return digest


def revision(checksums: Mapping[str, str]) -> str:
    """One checksum for several files: what `sha256sum FILES | sha256sum` gives, with FILES in order."""
    lines = "".join(f"{checksums[name]}  {name}\n" for name in sorted(checksums))
    return hashlib.sha256(lines.encode()).hexdigest()
