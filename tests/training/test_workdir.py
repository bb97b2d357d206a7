import jax
import pytest
from etils import epath

from evit_jax.errors import EvitError
from evit_jax.models.compilation import cached_compilation
from evit_jax.training.record.identity import differences, identify
from evit_jax.training.record.logbook import Logbook
from evit_jax.training.record.workdir import Workdir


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
    monkeypatch.setattr("evit_jax.training.record.logbook.is_remote", lambda path: True)
    for start, steps in ((0, (1, 2, 3)), (2, (3, 4))):
        logbook = Logbook(Workdir(tmp_path), start)
        for step in steps:
            logbook.write(step, {"loss": start})
        assert len(log_of(tmp_path)) == start
        logbook.sync()
    assert [(line["step"], line["loss"]) for line in log_of(tmp_path)] == [(1, 0), (2, 0), (3, 2), (4, 2)]


def test_compiled_programs_are_kept_in_the_workdir(tmp_path):
    shared = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", None)
    try:
        with cached_compilation(epath.Path(tmp_path)):
            jax.jit(lambda number: number + 1)(1)
        assert not jax.config.values["jax_compilation_cache_dir"]
    finally:
        jax.config.update("jax_compilation_cache_dir", shared)
    assert list(tmp_path.iterdir())
