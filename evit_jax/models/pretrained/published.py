"""A publisher's files: where a named model's are downloaded from, their checksums, and what they hold."""

import hashlib
import json
import logging
import os
import re
import string
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
from jaxtyping import UInt8
from PIL import Image

from evit_base.errors import EvitError, Unreachable, printable, require_extra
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


_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_MAX_CHARACTERS = 10_000
_MAX_JSON_BYTES = 1 << 20
_MAX_SIDE = 2048
_FILES = ("config.json", "model.safetensors", "preprocessor_config.json")
FILES = {"dinov2": _FILES, "siglip": (*_FILES, "spiece.model")}
# Whether each name of an activation means GELU's approximation by tanh.
_TANH = {"gelu": False, "gelu_pytorch_tanh": True, "gelu_new": True}
_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


# A picture is resized whole and then cropped, as by its publisher, unless it is this much longer than wide.
_MAX_ASPECT = 16
# Sides over twice this many times the result's are first shrunk by averaging, which bounds memory.
_REDUCING_GAP = 32


class Framing(NamedTuple):
    """The picture is squeezed to `side`, or its shorter side is made `shortest` and its centre is cut out."""

    side: int
    shortest: int | None
    filter: Image.Resampling

    def __call__(self, picture: Image.Image) -> UInt8[np.ndarray, "side side 3"]:
        picture = picture if picture.mode == "RGB" else picture.convert("RGB")
        side, short = self.side, min(picture.size)
        width, height = (self.shortest * edge // short if self.shortest else side for edge in picture.size)
        left, top = (width - side) // 2, (height - side) // 2
        if max(width, height) <= _MAX_ASPECT * min(width, height):
            whole = picture.resize((width, height), self.filter, reducing_gap=_REDUCING_GAP)
            return np.asarray(whole.crop((left, top, left + side, top + side)))
        # Pillow holds a box in single precision, so what is far from the centre is cut off first.
        scale = np.tile(np.divide(picture.size, (width, height)), 2)
        box = np.array([left, top, left + side, top + side]) * scale
        near = np.clip(box + np.array([-4, -4, 4, 4]) * short, 0, picture.size * 2).astype(int)
        part = picture.crop(tuple(near.tolist()))
        return np.asarray(
            part.resize((side, side), self.filter, tuple((box - np.tile(near[:2], 2)).tolist()))
        )


class Shape(NamedTuple):
    """The sizes of one Transformer. `hidden` is the width of its MLPs."""

    width: int
    hidden: int
    heads: int
    depth: int
    epsilon: float
    tanh: bool


class Text(NamedTuple):
    shape: Shape
    tokens: int
    vocabulary: int


class Description(NamedTuple):
    """`grid` is the patches a side that positions were learned for. `mean` and `deviation` are of bytes."""

    family: str
    image: Shape
    patch: int
    grid: int
    framing: Framing
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    text: Text | None


def describe(folder: Path) -> Description:
    """Reads a publisher's folder, or says what is wrong with it."""
    if not (folder / "config.json").is_file():
        raise EvitError(
            f"{folder} holds no pretrained model: give siglip, dinov2, or a folder with its config.json"
        )
    try:
        config = _read(folder / "config.json")
        if (family := config.get("model_type")) not in FILES:
            raise EvitError(f"{folder} holds a model of type {family!r:.40}: give a SigLIP or a DINOv2")
        if missing := [name for name in FILES[family] if not (folder / name).is_file()]:
            raise EvitError(f"{folder} lacks {' and '.join(missing)}: copy the publisher's whole folder")
        return _describe(family, config, _read(folder / "preprocessor_config.json"))
    except EvitError:
        raise
    except NotImplementedError as error:
        raise EvitError(f"the model in {folder} has {error}, which evit cannot run: give another") from None
    except (ValueError, KeyError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise damaged(folder, f"its settings: {error}") from error


def damaged(folder: Path, how: str) -> EvitError:
    return EvitError(f"the model in {folder} is damaged ({how[:200]}): download or copy it again")


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return json.loads(file.read(_MAX_JSON_BYTES))


def _describe(family: str, config: dict[str, Any], preprocessor: dict[str, Any]) -> Description:
    # A publisher's file leaves out whatever has its usual value.
    image, text = config, None
    if family == "siglip":
        image, words = config.get("vision_config", {}), config.get("text_config", {})
        tokens, vocabulary = _count(words, "max_position_embeddings", 64), _count(words, "vocab_size", 32000)
        text = Text(_shape(family, words), tokens, vocabulary)
    if image.get("use_swiglu_ffn") or not image.get("qkv_bias", True):
        raise NotImplementedError("gated MLPs or attention without biases")
    patch, framing = _count(image, "patch_size", 16 if text else 14), _framing(preprocessor)
    grid = _count(image, "image_size", 224) // patch
    if framing.side < patch or (text and framing.side // patch != grid):
        raise ValueError(f"pictures of {framing.side} pixels do not fit its patches")
    scale = preprocessor.get("rescale_factor", 1 / 255) if preprocessor.get("do_rescale", True) else 1
    mean, deviation = [0, 0, 0], [1, 1, 1]
    if preprocessor.get("do_normalize", True):
        mean, deviation = preprocessor["image_mean"], preprocessor["image_std"]
    if len(mean) != 3 or len(deviation) != 3:
        raise ValueError("image_mean and image_std need three numbers each")
    of_bytes = (tuple(value / scale for value in values) for values in (mean, deviation))
    return Description(
        family, _shape(family, image), patch, grid, framing, next(of_bytes), next(of_bytes), text
    )


def _shape(family: str, config: dict[str, Any]) -> Shape:
    width, heads = _count(config, "hidden_size", 768), _count(config, "num_attention_heads", 12)
    if width % heads:
        raise ValueError(f"{heads} heads do not divide a width of {width}")
    if family == "siglip":
        hidden, activation = _count(config, "intermediate_size", 3072), "gelu_pytorch_tanh"
    else:
        hidden, activation = int(width * float(config.get("mlp_ratio", 4))), "gelu"
    if (activation := config.get("hidden_act", activation)) not in _TANH:
        raise NotImplementedError(f"the activation {activation!r:.40}")
    depth, epsilon = _count(config, "num_hidden_layers", 12), float(config.get("layer_norm_eps", 1e-6))
    return Shape(width, hidden, heads, depth, epsilon, _TANH[activation])


def _framing(config: dict[str, Any]) -> Framing:
    cropped = bool(config.get("do_center_crop"))
    square = config["crop_size" if cropped else "size"]
    side = _count(square, "height")
    shortest = _count(config["size"], "shortest_edge") if cropped else None
    if side != square["width"] or not side <= (shortest or side) <= _MAX_SIDE:
        raise NotImplementedError(f"pictures that are padded, not square, or over {_MAX_SIDE} pixels")
    return Framing(side, shortest, Image.Resampling(config.get("resample", Image.Resampling.BICUBIC)))


def _count(config: dict[str, Any], name: str, default: int | None = None) -> int:
    if not isinstance(value := config.get(name, default), int) or value < 1:
        raise ValueError(f"{name} is {value!r}")
    return value


class Weights:
    """A publisher's `model.safetensors`. It is mapped, so only what is used is read.

    The library checks the file. It would also copy each array, where a CPU can use the mapped pages.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, path = folder, folder / "model.safetensors"
        try:
            safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            raise damaged(folder, "model.safetensors is cut short, or is no such file") from error
        file = np.asarray(np.memmap(path, mode="r"))
        start = 8 + int.from_bytes(file[:8].tobytes(), "little")
        self._entries, self._data = json.loads(file[8:start].tobytes()), file[start:]

    def array(self, name: str, *shape: int) -> np.ndarray:
        """As float32. `shape` is what the model's settings call for."""
        return self.stored(name, *shape).astype(np.float32, copy=False)

    def stored(self, name: str, *shape: int) -> np.ndarray:
        """`array` in the file's own type. NumPy knows bfloat16 once JAX is imported."""
        entry = self._entries.get(name)
        if entry is None or tuple(entry["shape"]) != shape:
            raise damaged(self._folder, f"its weights and config.json disagree about {name}")
        if entry["dtype"] not in _TYPES:
            raise damaged(self._folder, f"{name} is of type {entry['dtype']}")
        return self._data[slice(*entry["data_offsets"])].view(_TYPES[entry["dtype"]]).reshape(shape)


class Tokenizer:
    """SigLIP's. It gives every text the same number of tokens, by repeating the one that ends it."""

    def __init__(self, folder: Path, text: Text) -> None:
        require_extra("pretrained", "sentencepiece")
        import sentencepiece

        try:
            self._pieces = sentencepiece.SentencePieceProcessor(
                model_proto=(folder / "spiece.model").read_bytes()
            )
        except RuntimeError as error:
            raise damaged(folder, "spiece.model is no tokenizer") from error
        if not 0 < self._pieces.get_piece_size() <= text.vocabulary or self._pieces.eos_id() < 0:
            raise damaged(folder, "spiece.model is not this model's")
        self._length = text.tokens

    def __call__(self, text: str) -> list[int]:
        plain = " ".join(text[:_MAX_CHARACTERS].lower().translate(_NO_PUNCTUATION).split())
        # Arguments that are not UTF-8 arrive as lone surrogates.
        tokens = self._pieces.encode(plain.encode(errors="ignore"))
        if not tokens:
            raise EvitError("the text has no words: describe what the photo shows")
        kept = tokens[: self._length - 1]
        if len(kept) < len(tokens) or len(text) > _MAX_CHARACTERS:
            ending = printable(self._pieces.decode(kept)[-30:])
            logger.warning(
                'warning: the model reads %d tokens, so the text is cut after "%s"', self._length, ending
            )
        if self._pieces.unk_id() in kept:
            logger.warning("warning: the model does not know some of these characters: write in English")
        return kept + [self._pieces.eos_id()] * (self._length - len(kept))
