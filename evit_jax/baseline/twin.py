"""A PyTorch twin of the baseline's encoder, with the baseline's parameter names."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from evit_jax.models.vit import TOKENS
from evit_jax.models.vit_recipe import ViTConfig
from input_pipeline.records import HUFFMAN, LENGTHS


class Attention(nn.Module):
    def __init__(self, config: ViTConfig, fused: bool) -> None:
        super().__init__()
        self.config, self.fused = config, fused
        self.qkv = nn.Linear(config.width, 3 * config.width, bias=False)
        self.proj = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        c = self.config
        rate = c.layer_dropout.attention if self.training else 0.0
        query, key, value = self.qkv(x).unflatten(-1, (3, c.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.fused:
            y = functional.scaled_dot_product_attention(query, key, value, dropout_p=rate)
        else:
            weights = (query @ key.mT * query.shape[-1] ** -0.5).softmax(-1)
            y = functional.dropout(weights, rate) @ value
        y = self.proj(y.transpose(1, 2).flatten(2))
        for _ in range(2 if c.dropout_layout == "baseline" else 1):
            y = functional.dropout(y, c.dropout, self.training)
        return y


class MLP(nn.Module):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.rates = config.layer_dropout
        self.layer1 = nn.Linear(config.width, config.mlp)
        self.layer2 = nn.Linear(config.mlp, config.width)

    def forward(self, x: Tensor) -> Tensor:
        y = functional.gelu(self.layer1(x), approximate="tanh")
        y = self.layer2(functional.dropout(y, self.rates.hidden, self.training))
        return functional.dropout(y, self.rates.output, self.training)


class Residual(nn.Module):
    """x + branch(norm(x)). The nesting gives the names `fn.norm` and `fn.fn`."""

    def __init__(self, width: int, branch: nn.Module) -> None:
        super().__init__()
        self.fn = nn.ModuleDict({"norm": nn.LayerNorm(width), "fn": branch})

    def forward(self, x: Tensor) -> Tensor:
        return x + self.fn["fn"](self.fn["norm"](x))


class TwinEncoder(nn.Module):
    """Every token goes through every layer, as in the baseline. `fused` uses PyTorch's fused attention."""

    def __init__(self, config: ViTConfig, fused: bool = False) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.linear_encoding = nn.Linear(LENGTHS, width)
        self.huffman_code = nn.Sequential(
            nn.Linear(HUFFMAN, config.huffman_width),
            nn.LayerNorm(config.huffman_width),
            nn.GELU("tanh") if config.huffman_activation == "gelu" else nn.ReLU(),
            nn.Linear(config.huffman_width, width),
        )
        self.position_encoding = nn.ModuleDict({"pe": nn.Embedding(TOKENS, width)})
        branches = [branch for _ in range(config.depth) for branch in (Attention(config, fused), MLP(config))]
        self.transformer = nn.ModuleDict({"net": nn.Sequential(*(Residual(width, b) for b in branches))})
        self.pre_head_ln = nn.LayerNorm(width)

    def forward(self, lengths: Tensor, huffman: Tensor) -> Tensor:
        token = self.huffman_code(huffman.float())
        x = torch.cat([token[:, None], self.linear_encoding(lengths.float())], dim=1)
        positions = self.get_parameter("position_encoding.pe.weight")
        x = functional.dropout(x + positions, self.config.dropout, self.training)
        return self.pre_head_ln(self.transformer["net"](x))[:, 0].float()
