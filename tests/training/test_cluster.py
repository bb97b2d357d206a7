"""What the environment says about the cluster. Nothing here starts `jax.distributed`."""

import pytest

from evit_base.errors import EvitError
from evit_jax.training.cluster import cluster_arguments

SRUN = {"SLURM_STEP_NODELIST": "n[1-2]", "SLURM_NTASKS": "2", "SLURM_PROCID": "1", "SLURM_LOCALID": "0"}
POD = {"JOB_COMPLETION_INDEX": "2", "EVIT_NUM_PROCESSES": "4", "EVIT_COORDINATOR": "job-0.job:8476"}


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"KUBERNETES_SERVICE_HOST": "127.0.0.1"},
        {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"},
        SRUN | {"SLURM_NTASKS": "1"},
        POD | {"EVIT_NUM_PROCESSES": "1"},
        {"TPU_ML_PLATFORM": "JAX", "TPU_WORKER_HOSTNAMES": "localhost"},
    ],
)
def test_a_lone_process_joins_nothing(environment):
    assert cluster_arguments(environment) is None


def test_a_pod_of_an_indexed_job_needs_no_search():
    assert cluster_arguments(POD) == {
        "coordinator_address": "job-0.job:8476",
        "num_processes": 4,
        "process_id": 2,
        "cluster_detection_method": "deactivate",
        "coordinator_bind_address": None,
    }
    with pytest.raises(EvitError, match="EVIT_COORDINATOR"):
        cluster_arguments({"JOB_COMPLETION_INDEX": "0"})


@pytest.mark.parametrize(
    ("nodes", "gpus", "devices"), [("2", "4,5,6", [0, 1, 2]), ("1", "1", [0]), ("1", "0,1", None)]
)
def test_a_slurm_task_uses_the_gpus_that_are_its_own(nodes, gpus, devices):
    arguments = cluster_arguments(SRUN | {"SLURM_STEP_NUM_NODES": nodes, "CUDA_VISIBLE_DEVICES": gpus})
    assert (arguments["cluster_detection_method"], arguments.get("local_device_ids")) == ("slurm", devices)


@pytest.mark.parametrize("environment", [{"TPU_ML_PLATFORM": "JAX"}, {"TPU_WORKER_HOSTNAMES": "a,b"}])
def test_a_tpu_host_is_left_to_jax(environment):
    assert cluster_arguments(environment) == {}


def test_options_win_and_a_loopback_coordinator_listens_on_loopback_only():
    arguments = cluster_arguments(SRUN, "127.0.0.1:9000", 2, 0)
    assert arguments["coordinator_bind_address"] == "127.0.0.1:9000"
    assert arguments["cluster_detection_method"] == "deactivate"


@pytest.mark.parametrize(
    ("options", "message"),
    [(("a:1", None, None), "all three"), (("a", 2, 0), "HOST:PORT"), (("a:1", 2, 2), "counts from 0")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(EvitError, match=message):
        cluster_arguments({}, *options)


def test_a_tpu_job_on_gke_is_left_to_jax():
    assert cluster_arguments({"JOB_COMPLETION_INDEX": "1", "TPU_WORKER_HOSTNAMES": "a,b"}) == {}
