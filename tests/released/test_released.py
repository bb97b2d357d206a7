"""Whatever worked with a release goes on working. `surface.py` recorded `tests/golden/released`."""

import hashlib
import importlib.util
import json
from pathlib import Path

import pytest

from tests.released import surface

GOLDEN = Path(__file__).parents[1] / "golden"
API, COMMANDS, ROUTES, CONFIGS = (
    json.loads((GOLDEN / "released" / f"{name}.json").read_text())
    for name in ("api", "commands", "routes", "configs")
)


def accepts(now, then):
    """Whether every call that suited the parameters `then` means the same to the parameters `now`."""
    (old, old_named), (new, new_named) = (
        [part.split() for part in f"{words} ".partition("* ")[::2]] for words in (then, now)
    )
    in_order = [word.rstrip("=") for word in new[: len(old)]] == [word.rstrip("=") for word in old]
    kept = all({word, f"{word}="} & {*new, *new_named} for word in old + old_named)
    needed = {word for word in new + new_named if not word.endswith("=") and not word.startswith("*")}
    return in_order and kept and needed <= {*old, *old_named}


@pytest.mark.parametrize(
    ("now", "verdict"),
    [
        *(("a b= * c", True), ("a= b= d= * c= e=", True), ("a b= c=", True)),
        *(("b= a * c", False), ("a b * c", False), ("a b=", False), ("a b= * c d", False)),
    ],
)
def test_the_rule_for_parameters(now, verdict):
    assert accepts(now, "a b= * c") == verdict


@pytest.mark.parametrize("module", API)
def test_every_name_is_there_with_its_parameters(module):
    if ".twin" in module and not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    imported = importlib.import_module(module)
    for name, then in API[module].items():
        now = surface.describe(module, name)
        assert then is None or accepts(now, then), f"{name} took ({then}) and takes ({now})"
        if then and (fields := getattr(getattr(imported, name, None), "_fields", None)):
            assert list(fields) == then.replace("=", "").split(), f"{name} unpacks anew: see evit_base.grown"


def test_every_command_keeps_its_arguments():
    commands = surface.commands()
    for name, then in COMMANDS.items():
        now = commands[name]
        assert now["positional"][: len(then["positional"])] == then["positional"], name
        assert set(now["flags"]) >= set(then["flags"]), name
        assert set(now["required"]) <= set(then["required"]), name


def test_every_route_is_served():
    assert set(surface.routes(GOLDEN / "shield")) >= set(ROUTES)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_shipped_config_keeps_its_fields_and_its_losses(name):
    now, then = surface.tiny_run(name), CONFIGS[name]
    assert now["fields"] | then["fields"] == now["fields"]
    tolerance = 2e-2 if then["fields"]["dtype"] == "bfloat16" else 5e-4
    assert now["losses"] == pytest.approx(then["losses"], rel=tolerance)


def test_a_sweep_finds_the_runs_that_it_finished():
    """A run's folder is named by its config, so a new field must not rename it."""
    from evit_jax.baseline.runs import Dataset, Run
    from evit_jax.training.config_reader import read_config

    fields = CONFIGS["paper-moco"]["fields"]
    free = ("log_every", "peak_tflops", "checkpoint_every", "keep_checkpoints")
    decisive = {name: fields[name] for name in fields if name not in free}
    digest = hashlib.sha256(json.dumps([decisive, "data", None], sort_keys=True).encode()).hexdigest()
    assert Run(read_config("paper-moco"), Dataset("", "data", None)).name == f"vit-moco-{digest[:10]}"


def test_an_alias_is_kept():
    from evit_jax.search import file_routes
    from evit_jax.search.routes import ImageId

    assert ImageId is file_routes.ImageId
