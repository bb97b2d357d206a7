"""Fits an encoder that has statistics and nothing to learn."""

from evit_jax.evaluation.provenance import write_provenance
from evit_jax.models.model import Model
from evit_jax.training.config import Config
from evit_jax.training.data.examples import fit_statistics
from evit_jax.training.hosts import is_leader, together
from evit_jax.training.run import Data, Init, checked_inputs
from evit_jax.training.workdir import Workdir, identify


def fit_only(config: Config, data: Data, workdir: Workdir, init: Init) -> None:
    """Fits the statistics to the train rows, labelled or not, and saves the model."""
    with together():
        if is_leader():
            workdir.check_writable()
            _, store, _, examples, _ = checked_inputs(config, data, init)
            with workdir.held():
                workdir.claim(identify(config, store, None))
                write_provenance(workdir.path, store, examples.rows, data, None)
                model = Model(config.model, {"statistics": fit_statistics(examples, store)}, store.tags)
                workdir.offer(model, 0, {}, config.validation.metric)


fit_histogram = fit_only
