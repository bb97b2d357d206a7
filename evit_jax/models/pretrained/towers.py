"""The one Transformer behind SigLIP's two towers and DINOv2, and which of a publisher's arrays go where."""

import threading
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, UInt8

from evit_jax.models.compilation import cached_compilation
from evit_jax.models.embedder import Runner, batch_sizes, over_rows
from evit_jax.models.kernels import attention
from evit_jax.models.pretrained.published import Description, Shape, Text, Weights
from evit_jax.models.sampling import Dropout

Params = dict[str, Any]

# Photos in a batch, and how many such batches a user's own may be. A CPU is slower on larger ones.
PER_CPU, PER_ACCELERATOR, _MOST_USUAL_BATCHES = 2, 64, 16

_programs: dict[tuple, jax.stages.Compiled] = {}
_lock = threading.Lock()
_normal = nn.initializers.normal(0.02)


class Linear(nn.Module):
    """A dense layer whose matrix lies as PyTorch stores it, so that loading moves nothing about."""

    features: int

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch features"]:
        weight = self.param("weight", _normal, (self.features, x.shape[-1]))
        rows = x.reshape(-1, x.shape[-1]).astype(weight.dtype)
        product = jnp.einsum("ri,fi->rf", rows, weight, preferred_element_type=jnp.float32)
        return (product + self.param("bias", _normal, (self.features,))[None]).reshape(*x.shape[:-1], -1)


class Mlp(nn.Module):
    shape: Shape

    @nn.compact
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        x = Linear(self.shape.hidden, name="up")(nn.LayerNorm(self.shape.epsilon, name="norm")(x))
        x = nn.gelu(x) if self.shape.tanh else 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))
        return Linear(self.shape.width, name="down")(x)


class Attention(nn.Module):
    shape: Shape

    @nn.compact
    def __call__(
        self, asking: Float[Array, "batch queries width"], x: Float[Array, "batch tokens width"]
    ) -> Float[Array, "batch queries width"]:
        width = self.shape.width
        query = Linear(width, name="query")(asking)
        key, value = Linear(width, name="key")(x), Linear(width, name="value")(x)
        return Linear(width, name="out")(attention(query, key, value, self.shape.heads, Dropout()))


class Layer(nn.Module):
    """With `only`, it computes just that token, which is all that a last layer need do."""

    shape: Shape
    only: int | None = None

    @nn.compact
    def __call__(self, x: Float[Array, "batch tokens width"]) -> Float[Array, "batch kept width"]:
        asking = normed = nn.LayerNorm(self.shape.epsilon, name="norm")(x)
        if self.only is not None:
            x, asking = x[:, self.only, None], normed[:, self.only, None]
        x += Attention(self.shape, name="attention")(asking, normed)
        return x + Mlp(self.shape, name="mlp")(x)


class Patches(nn.Module):
    """Turns pixels into tokens. `positions` holds the class token too, if there is one."""

    width: int
    patch: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    class_token: bool

    @nn.compact
    def __call__(self, pixels: UInt8[Array, "batch side side 3"]) -> Float[Array, "batch tokens width"]:
        size, grid = self.patch, pixels.shape[1] // self.patch
        x = pixels[:, : grid * size, : grid * size].astype(jnp.float32)
        x = (x - jnp.array([[[self.mean]]])) / jnp.array([[[self.deviation]]])
        x = x.reshape(-1, grid, size, grid, size, 3).transpose(0, 1, 3, 5, 2, 4)
        x = Linear(self.width, name="projection")(x.reshape(len(x), grid * grid, -1))
        x = jnp.pad(x, ((0, 0), (int(self.class_token), 0), (0, 0)))
        return x + self.param("positions", _normal, x.shape[1:])[None]


class Readout(nn.Module):
    """Makes the tokens one vector: by the attention of a learned probe if `pooled`, else from the first."""

    shape: Shape
    pooled: bool = False
    projected: int | None = None

    @nn.compact
    def __call__(self, x: Float[Array, "batch tokens width"]) -> Float[Array, "batch dim"]:
        x = nn.LayerNorm(self.shape.epsilon, name="norm")(x)
        if self.pooled:
            probe: Any = self.param("probe", _normal, (self.shape.width,))
            x = Attention(self.shape, name="attention")(jnp.tile(probe, (len(x), 1, 1)), x)
            x += Mlp(self.shape, name="mlp")(x)
        return x[:, 0] if self.projected is None else Linear(self.projected, name="projection")(x[:, 0])


class Stage(NamedTuple):
    """A tower is a list of these."""

    module: nn.Module
    params: Params


def dinov2_tower(model: Description, weights: Weights) -> list[Stage]:
    shape, width = model.image, model.image.width
    learned = weights.array("embeddings.position_embeddings", 1, 1 + model.grid**2, width)[0]
    cubic = _cubic_matrix(model.grid, model.framing.side // model.patch)
    grid = learned[1:].reshape(model.grid, model.grid, width)
    grid = np.einsum("ay,bx,yxw->abw", cubic, cubic, grid, optimize=True).reshape(-1, width)
    first = learned[:1] + weights.array("embeddings.cls_token", 1, 1, width)[0]
    stages = [_patches(model, weights, "embeddings.patch_embeddings.projection", np.vstack([first, grid]))]
    for index in range(shape.depth):
        at = f"encoder.layer.{index}"
        names = "attention.query", "attention.key", "attention.value", "output.dense"
        params = _layer(weights, shape, at, ("norm1", "norm2"), [f"attention.{name}" for name in names])
        # The scale of each branch folds into the matrix that ends it.
        for number, last in enumerate([params["attention"]["out"], params["mlp"]["down"]], 1):
            scale = weights.array(f"{at}.layer_scale{number}.lambda1", width)
            last.update(weight=last["weight"] * scale[:, None], bias=last["bias"] * scale)
        stages.append(Stage(Layer(shape, 0 if index == shape.depth - 1 else None), params))
    return [*stages, Stage(Readout(shape), {"norm": _norm(weights, "layernorm", width)})]


def siglip_image_tower(model: Description, weights: Weights) -> list[Stage]:
    shape, width, head = model.image, model.image.width, "vision_model.head"
    positions = weights.array("vision_model.embeddings.position_embedding.weight", model.grid**2, width)
    matrices = np.split(weights.array(f"{head}.attention.in_proj_weight", 3 * width, width), 3)
    biases = np.split(weights.array(f"{head}.attention.in_proj_bias", 3 * width), 3)
    attention = {
        name: {"weight": weight, "bias": bias}
        for name, weight, bias in zip(("query", "key", "value"), matrices, biases, strict=True)
    }
    readout = {
        "norm": _norm(weights, "vision_model.post_layernorm", width),
        "probe": weights.array(f"{head}.probe", 1, 1, width)[0, 0],
        "attention": attention | {"out": _linear(weights, f"{head}.attention.out_proj", width, width)},
        "mlp": _mlp(weights, shape, head, "layernorm"),
    }
    return [
        _patches(model, weights, "vision_model.embeddings.patch_embedding", positions),
        *_siglip_layers(weights, shape, "vision_model", None),
        Stage(Readout(shape, pooled=True), readout),
    ]


def siglip_text_tower(text: Text, dim: int, weights: Weights) -> list[Stage]:
    """It takes what `word_tokens` gives, and reads the last token."""
    readout = {
        "norm": _norm(weights, "text_model.final_layer_norm", text.shape.width),
        "projection": _linear(weights, "text_model.head", dim, text.shape.width),
    }
    layers = _siglip_layers(weights, text.shape, "text_model", -1)
    return [*layers, Stage(Readout(text.shape, projected=dim), readout)]


def word_tokens(text: Text, weights: Weights, ids: np.ndarray) -> Float[np.ndarray, "texts tokens width"]:
    """The table of words stays on disk: a query needs a few of its rows."""
    at, width = "text_model.embeddings", text.shape.width
    words = weights.stored(f"{at}.token_embedding.weight", text.vocabulary, width)[ids].astype(np.float32)
    return words + weights.array(f"{at}.position_embedding.weight", text.tokens, width)


def _siglip_layers(weights: Weights, shape: Shape, tower: str, read: int | None) -> list[Stage]:
    norms, names = (
        ("layer_norm1", "layer_norm2"),
        [f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")],
    )
    return [
        Stage(
            Layer(shape, read if index == shape.depth - 1 else None),
            _layer(weights, shape, f"{tower}.encoder.layers.{index}", norms, names),
        )
        for index in range(shape.depth)
    ]


def _patches(model: Description, weights: Weights, at: str, positions: np.ndarray) -> Stage:
    width, size = model.image.width, model.patch
    module = Patches(width, size, model.mean, model.deviation, class_token=model.family == "dinov2")
    return Stage(module, {"projection": _linear(weights, at, width, 3, size, size), "positions": positions})


def _layer(weights: Weights, shape: Shape, at: str, norms: tuple[str, str], attention: list[str]) -> Params:
    names = zip(("query", "key", "value", "out"), attention, strict=True)
    return {
        "norm": _norm(weights, f"{at}.{norms[0]}", shape.width),
        "attention": {
            ours: _linear(weights, f"{at}.{theirs}", shape.width, shape.width) for ours, theirs in names
        },
        "mlp": _mlp(weights, shape, at, norms[1]),
    }


def _mlp(weights: Weights, shape: Shape, at: str, norm: str) -> Params:
    return {
        "norm": _norm(weights, f"{at}.{norm}", shape.width),
        "up": _linear(weights, f"{at}.mlp.fc1", shape.hidden, shape.width),
        "down": _linear(weights, f"{at}.mlp.fc2", shape.width, shape.hidden),
    }


def _linear(weights: Weights, at: str, outputs: int, *inputs: int) -> Params:
    weight = weights.array(f"{at}.weight", outputs, *inputs).reshape(outputs, -1)
    return {"weight": weight, "bias": weights.array(f"{at}.bias", outputs)}


def _norm(weights: Weights, at: str, width: int) -> Params:
    return {"scale": weights.array(f"{at}.weight", width), "bias": weights.array(f"{at}.bias", width)}


def _cubic_matrix(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """Resamples as DINOv2 was trained to: Keys's kernel at -0.75, where JAX's and Pillow's are at -0.5."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d = np.abs(centres - taps)
    shares = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    return np.einsum("nt,nto->no", shares, np.eye(old)[taps.clip(0, old - 1)]).astype(np.float32)


def tower_sizes(batch_size: int | None) -> list[int]:
    """A short batch is padded to a power of two for each device."""
    usual = PER_CPU if jax.local_devices()[0].platform == "cpu" else PER_ACCELERATOR
    return batch_sizes(batch_size, usual, _MOST_USUAL_BATCHES * usual, [1 << power for power in range(10)])


def tower_runner(stages: list[Stage], sizes: list[int], dtype: str) -> Runner:
    """`dtype` is that of the factors of each dense layer."""

    def cast(path: Any, array: np.ndarray) -> np.ndarray:
        return array.astype(jnp.dtype(dtype), copy=False) if path[-1].key == "weight" else array

    def tower(mesh: Mesh, params: list[Params], x: jax.Array) -> jax.Array:
        for module, own in zip(modules, params, strict=True):
            x = run(module, mesh, dtype, own, x)
        return x

    modules = [stage.module for stage in stages]
    return Runner(tower, jax.tree.map_with_path(cast, [stage.params for stage in stages]), sizes)


def jitted(module: nn.Module, mesh: Mesh) -> jax.stages.Wrapped:
    def stage(params: Params, x: jax.Array) -> Any:
        # Left to itself, an accelerator rounds float32 factors to 11 bits or fewer.
        with jax.default_matmul_precision("highest"):
            return module.apply({"params": params}, x)

    return over_rows(stage, mesh)


def run(module: nn.Module, mesh: Mesh, dtype: str, params: Params, x: jax.Array) -> jax.Array:
    """Equal modules share one program, so a tower compiles one layer and not twelve."""
    key = module, mesh, dtype, x.shape
    with _lock:
        if key not in _programs:
            with cached_compilation(quick_ones=True):
                _programs[key] = jitted(module, mesh).lower(params, x).compile()
    return _programs[key](params, x)
