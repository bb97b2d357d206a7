import shutil
from pathlib import Path

import jax
import pytest

from evit_base.errors import EvitError
from evit_jax import read_config, train
from evit_jax.models.compilation import cached_compilation
from evit_jax.training.log import Logbook
from evit_jax.training.workdir import Workdir, differences, identify

GOLDEN = Path(__file__).parents[1] / "golden" / "training"
RELEASED_RUN = """
    steps=4 checkpoint_every=2 batch_size=4 log_every=1 moco.queue_size=12 validation.fraction=0
    model.width=4 model.depth=1 model.heads=1 model.mlp=4 model.huffman_width=4 optimiser.learning_rate=0.05
"""


def test_a_second_run_cannot_enter(tmp_path):
    with Workdir(tmp_path).held(), pytest.raises(EvitError, match="another run is using"):
        Workdir(tmp_path).held().__enter__()


@pytest.mark.parametrize("name", ["checkpoints/1", "run.json", "metrics.jsonl", "trained-on.npz"])
def test_a_folder_with_another_programs_files_is_refused(tiny, store, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(EvitError, match="not written by evit train"):
        Workdir(tmp_path).claim(identify(tiny(), store, None))


@pytest.mark.parametrize("command", [["train"], ["launch", "local"], ["experiment"]])
def test_a_read_only_workdir_is_named_before_the_data_is_read(
    evit, tiny_file, experiment_file, tmp_path, monkeypatch, command
):
    monkeypatch.setattr("os.access", lambda path, mode: path != tmp_path)
    (data := tmp_path / "f.npz").write_text("no features")
    config = experiment_file if command == ["experiment"] else tiny_file
    outcome = evit(*command, config, "--data", data, "--workdir", tmp_path / "run")
    assert (outcome.status, outcome.err.count("\n"), f"{tmp_path} is read-only" in outcome.err) == (
        1,
        1,
        True,
    )


def test_a_run_that_saved_nothing_may_be_replaced(tiny, store, tmp_path):
    for seed in (0, 1):
        Workdir(tmp_path).claim(identify(tiny(f"seed={seed}"), store, None))
    assert '"seed": 1' in (tmp_path / "run.json").read_text()


def test_a_field_added_since_the_run_began_counts_as_its_default(tiny, store):
    old = identify(tiny(), store, None)
    del old["config"]["dtype"]
    assert differences(old, identify(tiny(), store, None)) == []
    assert differences(old, identify(tiny("dtype=bfloat16"), store, None)) == [
        "dtype is bfloat16 and was float32"
    ]


def test_a_log_in_a_bucket_is_uploaded_whole(log_of, tmp_path, monkeypatch):
    # A folder stands for the bucket: any real use of a gs:// path would go to the network.
    monkeypatch.setattr("evit_jax.training.log.is_remote", lambda path: True)
    for start, steps in ((0, (1, 2, 3)), (2, (3, 4))):
        logbook = Logbook(Workdir(tmp_path), start)
        for step in steps:
            logbook.write(step, {"loss": start})
        assert len(log_of(tmp_path)) == start
        logbook.sync()
    assert [(line["step"], line["loss"]) for line in log_of(tmp_path)] == [(1, 0), (2, 0), (3, 2), (4, 2)]


@pytest.fixture
def compiled_with(tmp_path, monkeypatch):
    """Compiles a program as a run does, with a cache given to JAX or none, and lists the files written."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    shared = jax.config.values["jax_compilation_cache_dir"]

    def compile_one(given=None):
        jax.config.update("jax_compilation_cache_dir", given)
        with cached_compilation(quick_ones=True):
            jax.jit(lambda number: number + 1)(1)
        assert jax.config.values["jax_compilation_cache_dir"] == given
        return list(tmp_path.rglob("*-cache"))

    yield compile_one
    jax.config.update("jax_compilation_cache_dir", shared)


def test_compiled_programs_are_kept_in_a_folder_of_the_users_alone(compiled_with):
    [program] = compiled_with()
    assert program.parent.stat().st_mode & 0o777 == 0o700
    program.unlink()
    program.parent.chmod(0o777)
    assert not compiled_with()


def test_no_host_of_several_skips_compiling(compiled_with, tmp_path, monkeypatch):
    assert compiled_with(str(tmp_path / "given"))
    shutil.rmtree(tmp_path / "given")
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert compiled_with() == compiled_with(str(tmp_path / "given")) == []


def test_a_released_run_goes_on_without_its_recipes_corrections(make_store, log_of, tmp_path):
    workdir = shutil.copytree(GOLDEN / "workdir-checksums", tmp_path / "run")
    expected, settings = [line["loss"] for line in log_of(workdir)], RELEASED_RUN.split()
    run = make_store((4, 4)), workdir
    with pytest.raises(EvitError, match="shuffle_key_huffman is True and was False"):
        train(read_config("paper-moco", [*settings, "moco.shuffle_key_huffman=true"]), *run)
    for _ in range(2):
        assert train(read_config("paper-moco", settings), *run, devices=jax.devices()[:1]).step == 4
    assert [line["loss"] for line in log_of(workdir)] == pytest.approx(expected, rel=1e-3)
    assert Workdir(tmp_path / "new").as_started(read_config("paper-moco")).moco.shuffle_key_huffman


def test_the_objectives_arrays_must_be_the_same_again(tiny, store):
    plain, first, second = (identify(tiny(), store, None, arrays=digest) for digest in (None, "a", "b"))
    released = {name: plain[name] for name in ("config", "data", "init")}
    assert differences(released, plain) == differences(first, first) == []
    for old, new in ((released, first), (first, plain), (first, second)):
        [change] = differences(old, new)
        assert "teacher" in change
