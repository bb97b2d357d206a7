"""Between our parameters and the baseline's state dicts, as NumPy arrays."""

import re
from collections.abc import Mapping

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from evit_jax.errors import EvitError
from evit_jax.models.encoder import Variables
from evit_jax.models.model import Model
from evit_jax.models.vit import TOKENS
from evit_jax.models.vit_recipe import ViTConfig
from input_pipeline.records import HUFFMAN, LENGTHS, Tags

State = dict[str, np.ndarray]
QUERY, KEY, SUPERVISED = "encoder_q.net.", "encoder_k.net.", "net."
POSITION_IDS = "position_encoding.position_ids"


def _weights(config: ViTConfig) -> list[tuple[str, str, tuple[int, ...]]]:
    """Each array's name in the baseline, its name here, and its shape in the baseline."""
    width, hidden = config.width, config.huffman_width

    def dense(theirs: str, ours: str, outputs: int, inputs: int) -> list:
        kernel = (f"{theirs}.weight", f"{ours}/kernel", (outputs, inputs))
        return [kernel, (f"{theirs}.bias", f"{ours}/bias", (outputs,))]

    def norm(theirs: str, ours: str, size: int) -> list:
        return [(f"{theirs}.weight", f"{ours}/scale", (size,)), (f"{theirs}.bias", f"{ours}/bias", (size,))]

    weights = [
        *dense("linear_encoding", "blocks", width, LENGTHS),
        *dense("huffman_code.0", "huffman_token/hidden", hidden, HUFFMAN),
        *norm("huffman_code.1", "huffman_token/norm", hidden),
        *dense("huffman_code.3", "huffman_token/output", width, hidden),
        ("position_encoding.pe.weight", "positions", (TOKENS, width)),
    ]
    for index in range(config.depth):
        attention, mlp = (f"transformer.net.{2 * index + branch}.fn" for branch in (0, 1))
        weights += [
            *norm(f"{attention}.norm", f"layer_{index}/attention_norm", width),
            (f"{attention}.fn.qkv.weight", f"layer_{index}/qkv/kernel", (3 * width, width)),
            *dense(f"{attention}.fn.proj", f"layer_{index}/projection", width, width),
            *norm(f"{mlp}.norm", f"layer_{index}/mlp_norm", width),
            *dense(f"{mlp}.fn.layer1", f"layer_{index}/hidden", config.mlp, width),
            *dense(f"{mlp}.fn.layer2", f"layer_{index}/output", width, config.mlp),
        ]
    return weights + norm("pre_head_ln", "norm", width)


def _turn(name: str, array: np.ndarray) -> np.ndarray:
    """A dense layer's matrix is [inputs, outputs] in Flax and [outputs, inputs] in PyTorch."""
    return np.array(array.T if name.endswith("kernel") else array, np.float32, order="C")


def encoder_state(config: ViTConfig, params: Variables) -> State:
    """One encoder's parameters under the baseline's names."""
    flat = flatten_dict(params, sep="/")
    return {theirs: _turn(ours, np.asarray(flat[ours])) for theirs, ours, _ in _weights(config)}


def model_state(model: Model) -> State:
    """The state dict of the baseline's MoCo model if `model` has a queue, else of its supervised one."""
    config, head = model.config, model.head
    if not isinstance(config, ViTConfig) or not config.huffman_token or config.pixels:
        raise EvitError(
            "the baseline has only the ViT with a Huffman token: give a model from a vit-*, paper-* or "
            "baseline-* config, or an imported one"
        )

    def encoder(prefix: str, params: Variables, unused: str) -> State:
        extras = {
            "cls_token": np.array(head.get(unused, np.zeros((1, 1, config.width), np.float32))),
            POSITION_IDS: np.arange(TOKENS)[None],
        }
        return {prefix + name: array for name, array in (extras | encoder_state(config, params)).items()}

    if "queue" not in head:
        centres = {"margin.weight": np.array(head["centres"])} if "centres" in head else {}
        return encoder(SUPERVISED, model.variables["params"], "cls_token") | centres
    return {
        "queue": np.array(head["queue"].T, order="C"),
        "queue_ptr": np.array(head["pointer"], np.int64).reshape(1),
        **encoder(QUERY, model.variables["params"], "cls_token"),
        **encoder(KEY, head["key_encoder"], "key_cls_token"),
    }


def state_model(state: Mapping[str, np.ndarray], heads: int = 8) -> Model:
    """The model in a baseline state dict, with its sizes read from the shapes.

    The baseline's `cls_token` takes no part in its output; it is kept in the head for `model_state`.
    """
    # DataParallel and torch.compile each put a level of their own into the names.
    left = {re.sub(r"(^|(?<=\.))((module|_orig_mod)\.)+", "", name): array for name, array in state.items()}
    prefix = QUERY if any(name.startswith(QUERY) for name in left) else SUPERVISED
    config = _read_sizes(left, prefix, heads)
    head: Variables = {}

    def encoder(prefix: str, unused: str) -> Variables:
        left.pop(prefix + POSITION_IDS, None)
        if prefix + "cls_token" in left:
            head[unused] = _take(left, prefix + "cls_token", (1, 1, config.width))
        flat = {
            ours: _turn(ours, _take(left, prefix + name, shape)) for name, ours, shape in _weights(config)
        }
        return unflatten_dict(flat, sep="/")

    params = encoder(prefix, "cls_token")
    if prefix == QUERY:
        head["key_encoder"] = encoder(KEY, "key_cls_token")
        head["queue"] = _take(left, "queue", (config.width, None)).T
        head["pointer"] = _take(left, "queue_ptr", (1,)).astype(np.int32).reshape(())
    elif "margin.weight" in left:
        head["centres"] = _take(left, "margin.weight", (None, config.width))
    if left:
        raise EvitError(f"it has weights that the baseline's model does not, such as {next(iter(left))!r}")
    return Model(config, {"params": params}, Tags("baseline"), head)


def _read_sizes(state: State, prefix: str, heads: int) -> ViTConfig:
    def rows(name: str) -> int:
        return len(_take(dict(state), prefix + name, (None, None)))

    return ViTConfig(
        width=rows("linear_encoding.weight"),
        huffman_width=rows("huffman_code.0.weight"),
        mlp=rows("transformer.net.1.fn.fn.layer1.weight"),
        depth=sum(name.startswith(prefix) and name.endswith(".fn.norm.weight") for name in state) // 2 or 1,
        heads=heads,
        huffman_activation="gelu",
        dropout_layout="baseline",
    )


def _take(state: State, name: str, shape: tuple[int | None, ...]) -> np.ndarray:
    """Removes an array from `state`, and checks it. None in `shape` is any size."""
    if name not in state:
        raise EvitError(f"it has no {name!r}, so it is not a checkpoint of the EViT baseline")
    array = state.pop(name)
    if array.ndim != len(shape) or any(
        want not in (None, n) for want, n in zip(shape, array.shape, strict=True)
    ):
        wanted = ", ".join(str(size or "N") for size in shape)
        raise EvitError(f"its {name!r} has shape {list(array.shape)} where the baseline has [{wanted}]")
    if not np.isfinite(array).all():
        raise EvitError(f"its {name!r} is not finite, so the run diverged: take an earlier checkpoint")
    return array.astype(np.float32)
