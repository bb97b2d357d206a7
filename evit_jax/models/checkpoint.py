"""Opens one of a workdir's checkpoints as a model."""

import json

from etils import epath

from evit_base.locations import bucket_path, names_in
from evit_jax.errors import EvitError
from evit_jax.models.checkpoint_files import COMMITTED, opened_checkpoint
from evit_jax.models.encoder import encoder_config
from evit_jax.models.model import Model


def saved_steps(folder: epath.Path) -> list[int]:
    """The steps of the whole checkpoints in `folder`, oldest first."""
    steps = sorted(int(name) for name in names_in(folder) if name.isdecimal())
    return [step for step in steps if not bucket_path(folder) or (folder / str(step) / COMMITTED).exists()]


def checkpoint_model(folder: epath.Path, best: Model) -> Model:
    """The model at `WORKDIR/checkpoints/STEP`. `best`, the workdir's own, has what no checkpoint holds."""
    import orbax.checkpoint as ocp

    if folder.name not in map(str, kept := saved_steps(folder.parent)):
        raise EvitError(f"{folder} is not kept: choose a step from {kept}, or raise keep_checkpoints")
    fields = json.loads((folder.parent.parent / "run.json").read_bytes())["config"]
    encoder = {name.removeprefix("model."): fields[name] for name in fields if name.startswith("model.")}
    config = encoder_config(encoder)
    with opened_checkpoint(folder, "choose another step") as item:
        state = ocp.PyTreeCheckpointer().restore(item)
    vote = best.variables.get("classes", {}).get("vote")
    return Model.trained(config, state["params"], state["statistics"] or {}, best.tags, vote=vote)
