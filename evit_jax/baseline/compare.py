"""Runs the JAX code and the PyTorch twin from the same weights, to compare their numbers and their speed."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from evit_base.errors import EvitError, require_extra
from evit_jax.baseline.checkpoints import encoder_state, model_state, read_checkpoint
from evit_jax.models.model import Model
from evit_jax.models.saved import load_model
from evit_jax.models.vit_recipe import ViTConfig
from evit_jax.objectives.augment import AugmentConfig
from evit_jax.objectives.objective import Batch
from evit_jax.training.config import Config, read_config
from evit_jax.training.parallel import Parallel
from evit_jax.training.run import initial_state, state_model
from evit_jax.training.step import TrainState
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Tags
from input_pipeline.store import open_features

Job = Literal["moco", "arcface", "embed"]
Runner = Callable[[int], Any]
JOBS: tuple[Job, ...] = ("moco", "arcface", "embed")
CONTENDERS = ("jax", "twin", "twin-best")
BOUNDS = {"embeddings": 1e-4, "losses": 1e-3, "weights": 1e-3, "queue": 1e-3, "final embeddings": 1e-3}


class Difference(NamedTuple):
    """The largest absolute difference in one quantity, and the most that it may be."""

    job: Job
    quantity: str
    largest: float
    bound: float

    @property
    def agrees(self) -> bool:
        return self.largest <= self.bound


def comparison_setup(
    source: str | Path | None = None, overrides: Sequence[str] = (), heads: int | None = None
) -> tuple[Config, Model | None]:
    """The baseline's settings at a small batch, with the model in `source`: a `.pth` or a saved model."""
    require_extra("torch", "torch")
    model, fields = None, []
    if source:
        model = read_checkpoint(source, heads) if Path(source).is_file() else load_model(source)
        model_state(model)
        fields = [f"model.{name}={str(value).lower()}" for name, value in vars(model.config).items()]
    elif heads is not None:
        fields = [f"model.heads={heads}"]
    shared = ["batch_size=4", "steps=3", "arcface.label_smoothing=0.1"]
    config = read_config("baseline-moco", [*shared, *fields, *overrides])
    encoder = config.model
    if not isinstance(encoder, ViTConfig) or not encoder.huffman_token or encoder.pixels:
        raise EvitError("the twin is the ViT with a Huffman token: drop the --set that changes that")
    if encoder.blocks < BLOCKS or encoder.closing_share or encoder.precondition or config.moco.mask_own_keys:
        raise EvitError("the twin trains on all blocks as they are: drop the --set that changes that")
    if config.optimiser.name != "sgd" or config.optimiser.clip:
        raise EvitError(
            "the twin trains by plain SGD, as the baseline does: drop the --set that changes that"
        )
    return config, model


def differences(
    config: Config, model: Model | None = None, data: str | Path | None = None
) -> Iterator[Difference]:
    """Compares embeddings, and then `config.steps` steps of each objective, in float32.

    The two cannot share random numbers, so dropout, augmentation and the key shuffle are off. The batch is
    the first images of `data`, or random.
    """
    from evit_jax.baseline.twin import Twin

    assert isinstance(config.model, ViTConfig)
    # The twin trains its positions, as the baseline does, even where they start as zeros.
    encoder = dataclasses.replace(config.model, dropout=0.0, positions=True)
    model = model and dataclasses.replace(model, config=encoder)
    head = model.head if model else {}
    queue_size = len(head["queue"]) if "queue" in head else config.moco.queue_size
    config = dataclasses.replace(
        config,
        model=encoder,
        dtype="float32",
        augment=AugmentConfig(),
        moco=dataclasses.replace(config.moco, shuffle_key_huffman=False, queue_size=queue_size),
        optimiser=dataclasses.replace(config.optimiser, warmup=0.0, decay="constant", reference_batch=0),
    )
    classes = len(head["centres"]) if "centres" in head else 100
    batch = _batch(config.batch_size, data)
    embed, inputs = jax.jit(encoder.build().apply), (batch.lengths[:, 0], batch.huffman[:, 0])
    for job in JOBS[:2]:
        settings = job_config(config, job)
        examples = batch._replace(labels=batch.labels % classes) if job == "arcface" else batch
        state = initial_state(settings, classes, init=model)
        start = state_model(settings, state, Tags())
        twin, parallel = Twin(settings, start), Parallel(settings, jax.local_devices()[:1])
        pairs: dict[str, list[tuple[Any, Any]]] = {}
        with jax.default_matmul_precision("highest"):
            if job == "moco":
                ours = embed(start.variables, *inputs)
                yield _difference("embed", "embeddings", [(ours, twin.embed(*map(twin.tensor, inputs)))])
            state, pairs["losses"] = parallel.copies(state), []
            for _ in range(config.steps):
                state, metrics = parallel.step(state, parallel.shares(examples))
                loss = twin.step(*twin.tensors(examples))
                pairs["losses"].append((parallel.fetch(metrics)["loss"], loss))
            end = state_model(settings, parallel.fetch(state), Tags())
            pairs["final embeddings"] = [
                (embed(end.variables, *inputs), twin.embed(*map(twin.tensor, inputs)))
            ]
        pairs["weights"] = _weight_pairs(encoder, end.variables["params"], twin.encoder)
        if job == "moco":
            pairs["weights"] += _weight_pairs(encoder, end.head["key_encoder"], twin.key_encoder)
            pairs["queue"] = [(end.head["queue"], twin.queue)]
        else:
            pairs["weights"].append((end.head["centres"], twin.centres.detach()))
        yield from (_difference(job, quantity, compared) for quantity, compared in pairs.items())


def _batch(size: int, data: str | Path | None) -> Batch:
    batch = random_batch(size)
    if data is None:
        return batch
    store = open_features(str(data))
    lengths, huffman = store.read(np.resize(store.catalogue.photo_rows, size))
    return batch._replace(
        lengths=np.stack([lengths, np.roll(lengths, 1, axis=1)], 1), huffman=np.stack([huffman] * 2, 1)
    )


def _weight_pairs(config: ViTConfig, params: Any, module: Any) -> list[tuple[Any, Any]]:
    theirs = module.state_dict()
    return [(array, theirs[name]) for name, array in encoder_state(config, params).items()]


def _difference(job: Job, quantity: str, pairs: list[tuple[Any, Any]]) -> Difference:
    largest = np.max([np.abs(np.asarray(ours) - theirs.numpy()).max() for ours, theirs in pairs])
    return Difference(job, quantity, float(largest), BOUNDS[quantity])


def speeds(
    config: Config,
    job: Job,
    contenders: Sequence[str] = CONTENDERS,
    rounds: int = 3,
    variants: Mapping[str, Config] | None = None,
) -> dict[str, float]:
    """Images a second for each contender, all with the settings of `config` and on the same kind of device.

    They take turns, so that a busy machine slows them alike, and each one's median round counts.
    `variants` names more runs of the JAX code, each with its own config of the same batch size.
    """
    import torch

    device = "cpu" if jax.local_devices()[0].platform == "cpu" else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        raise EvitError("JAX has an accelerator that PyTorch cannot use: set JAX_PLATFORMS=cpu to compare")
    try:
        runners = {name: prepare(name, job, config, device) for name in contenders}
    except torch._dynamo.exc.BackendCompilerFailed as error:
        raise EvitError("torch.compile failed: install a C++ compiler, or leave out --best") from error
    runners |= {name: prepare("jax", job, variant) for name, variant in (variants or {}).items()}
    for run in runners.values():
        run(1)
    rates = [[images_per_second(run, config.batch_size) for run in runners.values()] for _ in range(rounds)]
    return dict(zip(runners, map(statistics.median, zip(*rates, strict=True)), strict=True))


def dropout_words(config: Config) -> str:
    """The dropout that a training step runs with."""
    assert isinstance(config.model, ViTConfig)
    rate, attention = config.model.dropout, config.model.layer_dropout.attention
    return (
        f"dropout {rate:g}, {'also' if attention else 'not'} on attention weights" if rate else "no dropout"
    )


def speed_words(rates: dict[str, float], ours: str = "jax") -> str:
    """The result of `speeds` in one line, with how many times faster the JAX code is."""
    others = (
        f"{name} {rate:.2f} ({rates[ours] / rate:.2f}x)" for name, rate in rates.items() if name != ours
    )
    return ", ".join([f"{ours} {rates[ours]:.2f}", *others])


def random_batch(size: int) -> Batch:
    """Two sources for each example, with values in the range of real ones, and a label of its own."""
    random = np.random.default_rng(0)
    return Batch(
        random.integers(0, 9, (size, 2, BLOCKS, LENGTHS), np.uint8),
        random.integers(0, 1000, (size, 2, HUFFMAN), np.int32),
        np.arange(size, dtype=np.int32),
        np.arange(size, dtype=np.int32)[:, None],
    )


def job_config(config: Config, job: Job) -> Config:
    """`config` with the job's objective, and a queue long enough for its batch."""
    moco = dataclasses.replace(config.moco, queue_size=max(config.moco.queue_size, 2 * config.batch_size))
    return dataclasses.replace(config, objective="moco" if job == "moco" else "arcface", moco=moco)


def prepare(contender: str, job: Job, config: Config, device: str = "cpu") -> Runner:
    """Returns `run(count)`, which does `job` on `count` batches and waits for the last.

    The batch is on the device already. `device` is PyTorch's; JAX uses its first. Compiling is done here.
    """
    config = job_config(config, job)
    batch, state = random_batch(config.batch_size), initial_state(config, max(100, config.batch_size))
    model = state_model(config, state, Tags())
    if contender != "jax":
        return _twin(job, config, model, batch, best=contender == "twin-best", device=device)
    return _jax_embedding(config, model, batch) if job == "embed" else _jax_training(config, state, batch)


def images_per_second(run: Runner, batch_size: int, count: int = 1) -> float:
    """Times `count` batches."""
    start = time.perf_counter()
    run(count)
    return count * batch_size / (time.perf_counter() - start)


def _jax_training(config: Config, state: TrainState, batch: Batch) -> Runner:
    parallel = Parallel(config, jax.local_devices()[:1])
    state, batch = parallel.copies(state), parallel.shares(batch)
    step = parallel.step.lower(state, batch).compile()

    def run(count: int) -> Any:
        nonlocal state
        for _ in range(count):
            state, metrics = step(state, batch)
        return jax.block_until_ready((state, metrics))

    return run


def _jax_embedding(config: Config, model: Model, batch: Batch) -> Runner:
    inputs = jax.device_put((model.variables, batch.lengths[:, 0], batch.huffman[:, 0]))
    embed = jax.jit(partial(model.embed, dtype=config.dtype)).lower(*inputs).compile()
    return lambda count: jax.block_until_ready([embed(*inputs) for _ in range(count)])


def _twin(job: Job, config: Config, model: Model, batch: Batch, *, best: bool, device: str) -> Runner:
    from evit_jax.baseline.twin import Twin

    twin = Twin(config, model, best=best, device=device)
    if job == "embed":
        once = partial(twin.embed, twin.tensor(batch.lengths[:, 0]), twin.tensor(batch.huffman[:, 0]))
    else:
        once = partial(twin.step, *twin.tensors(batch))
    if best:
        once()
    return lambda count: [once() for _ in range(count)][-1].cpu()
