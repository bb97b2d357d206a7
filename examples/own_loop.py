"""A training loop of your own, from the library's parts: the ViT, tf.data, and ArcFace's loss.

python examples/own_loop.py FEATURES MODEL_FOLDER [--epochs 10] [--set FIELD=VALUE]
"""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import optax

import evit_jax
import input_pipeline
from evit_jax.objectives.arcface import arcface_loss
from input_pipeline.store import open_features


def main(arguments: Sequence[str] | None = None) -> list[float]:
    """Saves a model that `evit embed --model` takes, and returns each step's loss."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features")
    parser.add_argument("model_folder")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE")
    args = parser.parse_args(arguments)

    config, store = evit_jax.read_config("vit-small-arcface", args.set), open_features(args.features)
    model = evit_jax.create_model(config, store)
    dataset = input_pipeline.dataset(store, split="train", batch_size=config.batch_size, seed=config.seed)

    centres_key, steps_key = jax.random.split(jax.random.key(config.seed))
    centres = jax.random.normal(centres_key, (len(store.catalogue.classes), config.model.width))
    params = {"encoder": model.variables["params"], "centres": centres}
    optimiser = optax.adamw(3e-3)
    opt_state = optimiser.init(params)

    @jax.jit
    def train_step(params: Any, opt_state: Any, batch: Any, key: jax.Array) -> tuple[Any, Any, jax.Array]:
        def loss_of(params: Any) -> jax.Array:
            # A key for each image turns training on: the choice of blocks, the noise and any dropout.
            keys = jax.random.split(key, len(batch["label"]))
            variables = model.variables | {"params": params["encoder"]}
            embeddings: Any = model.module.apply(variables, batch["lengths"], batch["huffman"], keys)
            losses = arcface_loss(embeddings, params["centres"], batch["label"], config.arcface.scale)
            labelled = batch["label"] >= 0
            return losses.sum(where=labelled) / labelled.sum().clip(1)

        loss, gradients = jax.value_and_grad(loss_of)(params)
        updates, opt_state = optimiser.update(gradients, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    losses = []
    for step, batch in enumerate(dataset.repeat(args.epochs).as_numpy_iterator()):
        params, opt_state, loss = train_step(params, opt_state, batch, jax.random.fold_in(steps_key, step))
        losses.append(float(loss))
        if step % config.log_every == 0:
            print(f"step {step}: loss {loss:.3f}")

    trained = dataclasses.replace(model, variables=model.variables | {"params": params["encoder"]})
    evit_jax.save_model(trained, args.model_folder)
    return losses


if __name__ == "__main__":
    main()
