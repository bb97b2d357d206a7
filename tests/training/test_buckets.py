"""`gs://` paths, against a storage emulator that can be made to refuse."""

import http.server
import os
import re
import subprocess
import sys
import threading
from functools import partial
from types import SimpleNamespace
from urllib.parse import unquote

import numpy as np
import pytest

from evit_base.locations import local_copy, locate, names_in
from evit_jax.evaluation.files import read_embeddings
from evit_jax.models.checkpoint import saved_steps
from evit_jax.training.loop import train
from input_pipeline import tfds_store
from input_pipeline.shards import Chunk, Shard
from tests.training.isolation import isolated


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    """Serves `gs://photos`. It notes `requests`, and refuses those that match a key of `faults`."""
    from gcp_storage_emulator import server as emulator
    from gcp_storage_emulator.handlers.buckets import create_bucket
    from gcp_storage_emulator.server import RequestHandler, Storage

    seen = SimpleNamespace(requests=[], faults={})
    decode = emulator._decode_raw_data

    def keep_last_byte(body, handler):
        """gcsfs ends an upload with a bare LF. The emulator would take a file's last CR as part of that."""
        end = f"\n--{handler.headers.get_boundary()}--".encode()
        if body and body.endswith(end) and "uploadType=multipart" in handler.path:
            body = body.removesuffix(end) + b"\r" + end
        return decode(body, handler)

    monkeypatch.setattr(emulator, "_decode_raw_data", keep_last_byte)

    class Handler(RequestHandler):
        def parse_request(self):
            parsed = super().parse_request()
            seen.requests.append(line := unquote(self.requestline))
            for pattern, status in seen.faults.items():
                if re.search(pattern, line):
                    self.rfile.read(int(self.headers.get("Content-Length", 0)))
                    self.send_error(status)
                    return False
            # Cloud Storage takes the pieces of an upload by either method, and the emulator only by PUT.
            self.command = "PUT" if self.command == "POST" and "upload_id=" in line else self.command
            return parsed

    create_bucket("photos", storage := Storage(use_memory_fs=True))
    with http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, storage)) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.chdir(tmp_path)
        # A client that is killed leaves its requests half made.
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield seen
        server.shutdown()


@isolated()
def test_a_run_from_a_bucket_into_it_is_killed_resumed_and_embedded(
    bucket, evit, tiny, tiny_file, store, features_file, host_environment, log_of, wait_for, tmp_path
):
    tfds_store.write(
        "gs://photos/data", [Chunk(store.catalogue, store.features, store.tags)], "0" * 12, Shard()
    )
    command = [
        "train",
        tiny_file,
        "--data",
        "gs://photos/data",
        "--workdir",
        "gs://photos/run",
        "--set=steps=24",
    ]
    checkpoints = locate("gs://photos/run/checkpoints")
    environment = host_environment | {
        name: os.environ[name] for name in ("STORAGE_EMULATOR_HOST", "XDG_CACHE_HOME")
    }
    with subprocess.Popen([sys.executable, "-m", "evit_jax", *command], env=environment) as first:
        # Step 4 is whole, and the kill lands in the middle of a later save.
        wait_for(
            lambda: first.poll() is not None or any("checkpoints/8/" in line for line in bucket.requests)
        )
        first.kill()
    assert first.returncode == -9
    kept = saved_steps(checkpoints)

    for status, words in ((403, "denies access"), (503, "is unavailable")):
        bucket.faults = {r"GET /download/.*checkpoints/": status}
        refused = evit(*command, "--mistake-status", 2)
        assert refused.status == (2 if status == 403 else 1)
        assert f"{words} ({status})" in refused.err
        assert not re.search("damaged|delete|Traceback", refused.err)
    bucket.faults = {"": 403}
    assert "denies access" in evit(*command).err
    bucket.faults = {}

    resumed = evit(*command, "--profile")
    assert (resumed.status, f"resuming from step {kept[-1]}" in resumed.err) == (0, True), resumed.err
    assert names_in(checkpoints) == ["20", "24"]
    assert names_in("gs://photos/run/tensorboard/plugins/profile")
    assert sum(bool(re.search("/download/.*array_record", line)) for line in bucket.requests) == 1
    train(tiny("steps=24"), store, tmp_path / "alone")
    locate("gs://photos/run/metrics.jsonl").download(tmp_path / "copy" / "metrics.jsonl")
    ours, theirs = ([line["loss"] for line in log_of(tmp_path / name)] for name in ("copy", "alone"))
    assert ours == pytest.approx(theirs, rel=2e-3)

    locate("gs://photos/f.npz").upload(features_file)
    model = "--model", "gs://photos/run/checkpoints/24"
    assert evit("embed", features_file, "local.npz", *model).status == 0
    for shard in ("1/2", "0/2"):
        assert (
            evit("embed", "gs://photos/f.npz", "gs://photos/out/e.npy", *model, "--shard", shard).status == 0
        )
    assert names_in("gs://photos/out") == ["e.ids.txt", "e.npy"]
    remote, local = read_embeddings("gs://photos/out/e.npy"), read_embeddings("local.npz")
    assert remote.ids.tolist() == local.ids.tolist()
    np.testing.assert_allclose(remote.embeddings, local.embeddings, atol=1e-5)
    assert "holds features" in evit("embed", features_file, "gs://photos/f.npz", *model).err
    assert evit("export", "gs://photos/e.stablehlo", "--model", "gs://photos/run").status == 0
    assert locate("gs://photos/e.stablehlo").exists()
    assert not (tmp_path / "gs:").exists()


@isolated()
def test_an_experiment_and_a_large_file_live_in_a_bucket(
    bucket, evit, experiment_file, features_file, tmp_path
):
    for content in (np.random.default_rng(0).bytes(60 << 20), b"changed\r"):
        (tmp_path / "large").write_bytes(content)
        locate("gs://photos/large").upload(tmp_path / "large")
        assert local_copy("gs://photos/large").read_bytes() == content
    done = evit(
        "experiment",
        experiment_file,
        "--data",
        features_file,
        "--workdir",
        "gs://photos/x",
        "--set=seed=0",
        "--trained-on",
    )
    assert done.status == 0, done.err
    assert locate("gs://photos/x/results.txt").read_text() == done.out
