"""Fits the training-free descriptor, which has statistics and nothing to learn."""

import dataclasses

from evit_jax.errors import EvitError
from evit_jax.models.model import Model
from evit_jax.training.config import Config
from evit_jax.training.examples import fit_statistics, training_examples
from evit_jax.training.holdout import photos_in
from evit_jax.training.hosts import is_leader, together
from evit_jax.training.identity import identify
from evit_jax.training.run import Data, Init, open_store
from evit_jax.training.settings import MocoConfig
from evit_jax.training.workdir import Workdir


def fit_histogram(config: Config, data: Data, workdir: Workdir, init: Init) -> None:
    """Fits the whitening to the train rows, labelled or not, and saves the model."""
    if init is not None:
        raise EvitError("the histogram is fitted from the data alone: leave out --init")
    with together():
        if is_leader():
            store = open_store(data)
            unlabelled = dataclasses.replace(config, objective="moco", moco=MocoConfig(neighbours=0))
            examples = training_examples(unlabelled, store, photos_in(store.catalogue, "train"))
            with workdir.held():
                workdir.claim(identify(config, store, None))
                model = Model(config.model, {"statistics": fit_statistics(examples, store)}, store.tags)
                workdir.offer(model, 0, {}, config.validation.metric)
