"""The twin's MoCo and ArcFace steps. Augmentation is left out: the baseline does it in its data loader."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from evit_jax.baseline.checkpoints import encoder_state
from evit_jax.baseline.twin import TwinEncoder
from evit_jax.models.encoder import Variables
from evit_jax.models.model import Model
from evit_jax.models.vit_recipe import ViTConfig
from evit_jax.objectives.objective import Batch
from evit_jax.training.config import Config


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
