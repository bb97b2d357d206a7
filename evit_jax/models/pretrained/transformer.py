"""The one Transformer behind SigLIP's two towers and DINOv2, and what comes before and after it in each."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from evit_jax.models.kernels import attention
from evit_jax.models.pretrained.description import Shape
from evit_jax.models.sampling import Dropout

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
