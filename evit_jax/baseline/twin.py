"""A PyTorch twin of the baseline: its encoder, under its parameter names, and its MoCo and ArcFace steps.

Augmentation is left out, since the baseline does it in its data loader.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from evit_jax.baseline.checkpoints import encoder_state
from evit_jax.models.encoder import Variables
from evit_jax.models.model import Model
from evit_jax.models.vit import TOKENS
from evit_jax.models.vit_recipe import ViTConfig
from evit_jax.objectives.objective import Batch
from evit_jax.training.config import Config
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


class Twin:
    """The PyTorch side of a comparison, trained by SGD at a constant rate.

    Args:
        config: The objective and its settings.
        model: The starting weights, with the head that the objective needs.
        best: Use fused attention and `torch.compile`, which the baseline does not.
    """

    def __init__(self, config: Config, model: Model, *, best: bool = False, device: str = "cpu") -> None:
        assert isinstance(model.config, ViTConfig)
        self.config, self.architecture, self.best, self.device = config, model.config, best, device
        self.encoder = self._encoder(model.variables["params"])
        trained = list(self.encoder.parameters())
        if config.objective == "moco":
            self.key_encoder = self._encoder(model.head["key_encoder"]).requires_grad_(False)
            self.queue, self.pointer = self.tensor(model.head["queue"]), int(model.head["pointer"])
        else:
            self.centres = torch.nn.Parameter(self.tensor(model.head["centres"]))
            trained.append(self.centres)
        settings = config.optimiser
        self.optimiser = torch.optim.SGD(
            trained, settings.learning_rate, settings.momentum, weight_decay=settings.weight_decay
        )

    def tensor(self, array: Any) -> Tensor:
        """A copy of `array` on the twin's device."""
        return torch.tensor(np.asarray(array), device=self.device)

    def tensors(self, batch: Batch) -> list[Tensor]:
        """The arguments of `step`."""
        return [self.tensor(array) for array in (batch.lengths, batch.huffman, batch.labels)]

    @torch.no_grad()
    def embed(self, lengths: Tensor, huffman: Tensor) -> Tensor:
        """The encoder's output without dropout, not normalised."""
        return self._run(self.encoder.eval(), lengths, huffman)

    def step(self, lengths: Tensor, huffman: Tensor, labels: Tensor) -> Tensor:
        """Takes one step, and returns its loss."""
        self.encoder.train()
        if self.config.objective == "moco":
            loss = self._moco_loss(lengths, huffman)
        else:
            loss = self._arcface_loss(lengths[:, 0], huffman[:, 0], labels.long())
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return loss.detach()

    def _encoder(self, params: Variables) -> TwinEncoder:
        encoder = TwinEncoder(self.architecture, fused=self.best).to(self.device)
        state = encoder_state(self.architecture, params)
        encoder.load_state_dict({name: torch.from_numpy(array) for name, array in state.items()})
        if self.best:
            encoder.compile()
        return encoder

    def _run(self, encoder: TwinEncoder, lengths: Tensor, huffman: Tensor) -> Tensor:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.config.dtype == "bfloat16"):
            return encoder(lengths, huffman)

    def _arcface_loss(self, lengths: Tensor, huffman: Tensor, labels: Tensor) -> Tensor:
        settings = self.config.arcface
        encoded = self._run(self.encoder, lengths, huffman)
        cosine = functional.normalize(encoded) @ functional.normalize(self.centres).T
        own = cosine.gather(1, labels[:, None])
        widened = torch.where(
            own > math.cos(math.pi - settings.margin),
            torch.cos(torch.acos(own.clamp(-1 + 1e-7, 1 - 1e-7)) + settings.margin),
            own - settings.margin * math.sin(settings.margin),
        )
        logits = settings.scale * cosine.scatter(1, labels[:, None], widened)
        return functional.cross_entropy(logits, labels, label_smoothing=settings.label_smoothing)

    def _moco_loss(self, lengths: Tensor, huffman: Tensor) -> Tensor:
        settings, count = self.config.moco, len(lengths)
        views = [(lengths[:, source], huffman[:, source]) for source in (0, -1)]
        with torch.no_grad():
            for kept, new in zip(self.key_encoder.parameters(), self.encoder.parameters(), strict=True):
                kept.lerp_(new, 1 - settings.momentum)
            keys = {view: self._keys(*views[view]) for view in ((0, 1) if settings.symmetric else (1,))}
        losses = []
        for view, positives in keys.items():
            queries = functional.normalize(self._run(self.encoder, *views[1 - view]))
            if settings.batch_negatives:
                first, targets = queries @ positives.T, torch.arange(count, device=self.device)
            else:
                first = (queries * positives).sum(1, keepdim=True)
                targets = torch.zeros(count, dtype=torch.long, device=self.device)
            logits = torch.cat([first, queries @ self.queue.T], dim=1)
            losses.append(functional.cross_entropy(logits / settings.temperature, targets))
        arrivals = torch.cat(list(keys.values()))
        slots = (self.pointer + torch.arange(len(arrivals), device=self.device)) % len(self.queue)
        self.queue = self.queue.index_copy(0, slots, arrivals)
        self.pointer = (self.pointer + len(arrivals)) % len(self.queue)
        return torch.stack(losses).sum()

    def _keys(self, lengths: Tensor, huffman: Tensor) -> Tensor:
        if self.config.moco.shuffle_key_huffman:
            huffman = huffman[torch.randperm(len(huffman), device=self.device)]
        return functional.normalize(self._run(self.key_encoder, lengths, huffman))
