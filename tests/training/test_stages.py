"""`encrypt`, `extract` and `embed` in shards: launched, skipped, chained and followed."""

import json
import os
import shutil
import subprocess
import sys

import kubernetes_validate
import numpy as np
import pytest
import yaml

from evit_jax.evaluation.files import read_embeddings
from evit_jax.jpeg.folder import cipher_ids
from input_pipeline.store import open_features

ENCRYPT = ["encrypt", "photos", "cipher", "--key", "key", "--scheme", "shuffled", "--labels", "folders"]
EXTRACT = ["extract", "cipher", "features.npz"]
EMBED = ["embed", "cipher", "vectors.npy", "--model", "histogram"]
PODS = ["--volume", "claim:/shared", "--secret", "owner:/keys"]
IN_PODS = ["encrypt", "/shared/$(photos)", "/shared/cipher", "--key", "/keys/owner.key"]


@pytest.fixture
def _photos(evit, photo_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for photo in sorted(photo_folder.rglob("*.jpg"))[::3][:6]:
        (tmp_path / "photos" / photo.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, tmp_path / "photos" / photo.parent.name)
    assert evit("keygen", "key").status == 0


@pytest.fixture
def cipher(evit, _photos, tmp_path):
    assert evit(*ENCRYPT).status == 0
    return [tmp_path / "cipher" / image for image in cipher_ids("cipher")]


@pytest.fixture
def slurm(stand_in, tmp_path):
    """Numbers the jobs from 1, keeps their scripts as `job-N`, and has `squeue` print the file `queue`."""
    stand_in("squeue", "cat queue")
    (tmp_path / "queue").touch()
    return stand_in("sbatch", "n=$(grep -cz END sbatch.calls); cat > job-$n; echo Submitted batch job $n")


def content(out):
    if out.startswith("features"):
        return open_features(out).fingerprint
    found = read_embeddings(out)
    return found.ids.tolist(), np.round(found.embeddings, 4).tolist()


def flip(path):
    data, times = bytearray(path.read_bytes()), path.stat()
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


@pytest.mark.parametrize("command", [EXTRACT, ["extract", "cipher", "features"], EMBED])
def test_a_finished_shard_is_skipped_unless_its_output_or_input_has_changed(evit, cipher, tmp_path, command):
    def skipped(*shards):
        done = [evit(*command, "--shard", f"{shard}/2") for shard in shards]
        assert [each.status for each in done] == [0] * len(shards), done[-1].err
        return ["skipped" in each.err for each in done]

    def largest():
        return max((path for path in tmp_path.rglob("*-of-0*")), key=os.path.getsize)

    assert skipped(0, 0) == [False, True]
    flip(largest())
    assert skipped(0, 1, 0, 1) == [False, False, True, True]
    sharded = content(command[2])
    # As if a copy of an old file had taken its place.
    os.utime(cipher[0], (0, 0))
    assert not skipped(0, 1)[0]
    assert skipped(0, 1) == [True, True]
    assert evit(*command).status == 0
    assert content(command[2]) == sharded
    cipher[-1].unlink()
    assert skipped(0, 1) == [False, False]
    assert content(command[2]) != sharded


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize("output", ["features", "vectors.npy", "of-features.parquet"])
def test_an_edited_photo_costs_only_its_own_shard(evit, cipher, output, is_whole):
    def run(out, *shards):
        source = "all.npz" if output.startswith("of-features") else "cipher"
        assert source == "cipher" or evit("extract", "cipher", source).status == 0
        command = ["extract", source, out] if output == "features" else ["embed", source, out, *EMBED[3:]]
        done = [evit(*command, "--shard", shard) for shard in shards]
        assert [each.status for each in done] == [0] * len(shards), done[-1].err
        return ["skipped" in each.err for each in done]

    run(output, "0/3", "1/3", *["2/3"] * is_whole)
    edited = sorted(cipher)[2]
    edited.write_bytes(max((file.read_bytes() for file in cipher if file != edited), key=len))
    assert run(output, "2/3", "1/3", "0/3") == [is_whole, False, True]
    run(fresh := "features-fresh" if output == "features" else f"{output}.npz", "0/1")
    assert content(output) == content(fresh)


@pytest.mark.parametrize("command", [EXTRACT, EMBED])
def test_a_skipped_shard_names_its_bad_file_again(evit, cipher, command):
    cipher[0].write_bytes(b"no cipher file")
    os.utime(cipher[0], (0, 0))
    for is_skipped in (False, True):
        done = evit(*command, "--shard", "0/2", "--mistake-status", 2)
        assert (done.status, cipher[0].name in done.err, "skipped" in done.err) == (2, True, is_skipped)


@pytest.mark.parametrize("command", [EXTRACT, EMBED])
def test_a_shard_that_was_stopped_before_the_joining_does_it_when_skipped(evit, cipher, monkeypatch, command):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("input_pipeline.shards.Parts.join", stop)
        assert [evit(*command, "--shard", shard).status for shard in ("0/2", "1/2")][-1] == 130
    assert "skipped" in evit(*command, "--shard", "1/2").err
    assert content(command[2])


@pytest.mark.usefixtures("_photos")
def test_local_shards_give_what_one_process_gives(evit):
    for command in (ENCRYPT, EXTRACT):
        assert evit("launch", "local", "--shards", 2, "--at-once", 2, "--", *command).status == 0
    assert evit("extract", "cipher", "features-whole.npz").status == 0
    assert content("features.npz") == content("features-whole.npz")
    assert [job["done"] for job in json.loads(evit("status", "--json").out)] == [[0, 1], [0, 1]]


def test_local_tries_an_outage_again_and_no_mistake(evit, cipher, stand_in, tmp_path, monkeypatch):
    calls = stand_in(
        "python", "case ${*: -1} in 0/3) [[ -e once ]] || { touch once; kill -9 $$; } ;; 1/3) exit 2 ;; esac"
    )
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert evit("launch", "local", "--shards", 3, "--", *EXTRACT).status == 2
    assert [call[-1] for call in calls()] == ["0/3", "0/3", "1/3", "2/3"]
    told = evit("status", "features.npz")
    assert (told.status, told.out.endswith("2 done, 1 failed (1)\n")) == (1, True)


@pytest.mark.usefixtures("_photos")
def test_each_stage_waits_for_the_job_that_writes_its_input(evit, slurm, tiny_file, tmp_path):
    launches = [
        ["--shards", 4, "--at-once", 2, "--", *ENCRYPT],
        ["--shards", 2, "--", *EXTRACT],
        [tiny_file, "--data", tmp_path / "features.npz", "--workdir", "run"],
        ["--", "embed", "features.npz", "vectors.npz", "--model", "run/model"],
        ["--", "evaluate", "vectors.npz"],
    ]
    (tmp_path / "queue").write_text("".join(f"{job} 0 PENDING\n" for job in range(1, 6)))
    for launch in launches * 2:
        done = evit("launch", "slurm", *launch)
        assert done.status == 0, done.err
    scripts = [(tmp_path / f"job-{job}").read_text() for job in range(1, 6)]
    assert len(slurm()) == 5
    assert "#SBATCH --array=0-3%2\n" in scripts[0]
    assert json.loads((tmp_path / "key").read_text())["secret"] not in scripts[0]
    for script, after in zip(scripts[1:], ("1", "2", "2:3", "4"), strict=True):
        assert f"#SBATCH --dependency=afterok:{after}\n" in script
    short = "--data=features.npz", "--workdir=short", "--set=steps=1", "--set=batch_size=4", "--dry-run"
    assert "of an epoch of 6 photos" in evit("launch", "slurm", tiny_file, *short).err
    assert "still writing" in evit("launch", "slurm", "--shards", 5, "--", *ENCRYPT).err


def test_status_joins_what_slurm_knows_with_what_the_tasks_left(evit, cipher, slurm, stand_in, tmp_path):
    assert evit("launch", "slurm", "--shards", 6, "--", *EXTRACT).status == 0
    requeues = stand_in("scontrol")
    for shard, status in enumerate((0, 2, 1)):
        stand_in("srun", f"exit {status}")
        subprocess.run(["bash", "-c", f"SLURM_ARRAY_JOB_ID=1 SLURM_ARRAY_TASK_ID={shard} bash job-1"])
    assert requeues() == [["requeue", "1_2"]]
    (tmp_path / "queue").write_text("1 2 PENDING\n1 3 RUNNING\n1 4 PENDING\n9 5 RUNNING\n")
    [job] = json.loads(evit("status", "--json").out)
    assert [job[state] for state in ("done", "running", "queued", "failed")] == [[0], [3], [2, 4], [1, 5]]
    stand_in("squeue", "echo 'Unable to contact slurm controller' >&2; exit 1")
    assert "Unable to contact" in evit("status").err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--", "extract", "ciphre", "f.npz"], "ciphre does not exist"),
        (["--", *ENCRYPT[:3], "--key", "lost"], "lost does not exist"),
        (["--", *ENCRYPT[:3], "--key", "other"], "key"),
        (["--", *ENCRYPT[:3], "--key", "locked"], "EVIT_PASSPHRASE"),
        (["--shards", 2, "--", *ENCRYPT[:5], "--prune"], "--prune"),
        (["--shards", 2, "--", *EXTRACT], "--shards 3"),
        (["--", *EXTRACT, "--shard=0/2"], "--shards N"),
        (["--", "extract", "cipher", "photos"], "other files"),
        (["--", "embed", "cipher", "vectors.csv"], ".parquet"),
        (["--", *EMBED, "--dim", 7], "7"),
        (["--shards", 2, "--", "evaluate", "cipher"], "no shards"),
        (["--nodes", 2, "--", *EXTRACT], "--at-once"),
        (["--", "decrypt", "cipher", "out"], "encrypt, extract"),
    ],
)
def test_bad_input_is_refused_before_anything_is_submitted(
    evit, cipher, slurm, monkeypatch, arguments, cause
):
    assert evit(*EXTRACT, "--shard", "0/3").status == evit("keygen", "other").status == 0
    if "locked" in arguments:
        with monkeypatch.context() as patch:
            patch.setenv("EVIT_PASSPHRASE", "words")
            assert evit("keygen", "locked", "--passphrase").status == 0
    refused = evit("launch", "slurm", *arguments)
    assert (refused.status, slurm(), refused.err.count("\n")) == (1, [], 1), refused.err
    assert cause in refused.err


@pytest.mark.usefixtures("_photos")
def test_extract_is_not_chained_to_a_folder_that_will_be_sealed(evit, slurm, tmp_path):
    (tmp_path / "queue").write_text("1 0 RUNNING")
    assert evit("launch", "slurm", "--", *ENCRYPT[:5]).status == 0
    assert "--scheme shuffled" in evit("launch", "slurm", "--", *EXTRACT).err
    assert len(slurm()) == 1


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
@pytest.mark.parametrize("target", ["local", "slurm"])
def test_the_shell_passes_shellcheck(dry_run, cipher, target):
    script = dry_run(target, "--shards", 3, "--at-once", 2, "--", "extract", "cipher", "it's $(out)")
    result = subprocess.run(["shellcheck", "-"], input=script, text=True, capture_output=True)
    assert result.returncode == 0, result.stdout


def test_a_stage_is_a_valid_indexed_job_that_gets_its_key_from_a_secret(dry_run):
    options = "--shards", 5, "--at-once", 2, "--after", "download", "--namespace", "lab"
    documents = list(yaml.safe_load_all(dry_run("k8s", *options, *PODS, "--", *IN_PODS)))
    for document in documents:
        kubernetes_validate.validate(document, "1.34", strict=True)
        assert document["metadata"]["namespace"] == "lab"
    spec = documents[0]["spec"]
    assert (spec["completions"], spec["parallelism"], spec["suspend"]) == (5, 2, True)
    assert spec["template"]["spec"]["volumes"][-1]["secret"]["secretName"] == "owner"
    command = spec["template"]["spec"]["containers"][0]["command"]
    assert (command[2], command[-1]) == ("/shared/$$(photos)", "--shard=$(JOB_COMPLETION_INDEX)/5")


@pytest.mark.parametrize(("options", "cause"), [(PODS[:2], "--secret"), (PODS, "no secret owner")])
def test_a_key_that_no_pod_would_get_is_refused(evit, stand_in, options, cause):
    calls = stand_in("kubectl")
    refused = evit("launch", "k8s", *options, "--", *IN_PODS)
    assert (refused.status, cause in refused.err) == (1, True)
    assert all("apply" not in call for call in calls())


@pytest.mark.parametrize(("option", "cause"), [("--report", "will be lost"), ("--workdir", "is not sent")])
def test_a_report_and_its_runs_must_be_on_a_volume(evit, stand_in, option, cause):
    calls = stand_in("kubectl")
    launch = "launch", "k8s", *PODS[:2], "--", "evaluate", "/shared/vectors.npz", option
    refused = evit(*launch, "elsewhere")
    assert (refused.status, cause in refused.err, calls()) == (1, True, [])
    assert evit(*launch, "/shared/there").status == 0
