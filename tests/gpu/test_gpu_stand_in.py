"""The CUDA handler on real ranks, against the stand-in for a GPU in `support/gpu_tools/`."""

import sys

import pytest
from gpu_tools import stand_in
from gpu_tools.on_stand_in import CASES
from jobs import SUPPORT, run_job

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="CUDA needs Linux"),
]

INSTALL = f"""
import sys
sys.path.insert(0, {str(SUPPORT)!r})
from gpu_tools import stand_in
gpu = stand_in.install()
"""


def run_on_stand_in(source, n, **env):
    env = {**stand_in.environment(), "JAX_PLATFORMS": "cpu", **env}
    env["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # Most of the time goes to compiling.
    return run_job(INSTALL + source, n, env, timeout=400)


@pytest.fixture(scope="module")
def job():
    return run_on_stand_in("from gpu_tools import on_stand_in\non_stand_in.main(gpu)", 3)


@pytest.mark.parametrize("case", CASES, ids=": ".join)
def test_case(job, case):
    if f"passed {case}" not in job.stdout:
        reached = f"started {case}" in job.stdout
        pytest.fail(job.stderr if reached else "the job has ended before this case", pytrace=False)


def test_the_job_ends_well(job):
    assert job.status == 0, job.stderr


def test_the_stand_in_faults_when_the_host_touches_device_memory():
    source = """
gpu.cuda_handler = gpu.cpu_handler
import rankwise as rw
print("started", flush=True)
print("result", rw.allgather(1.0))
"""
    job = run_on_stand_in(source, 1, PYTHONFAULTHANDLER="1")
    assert "started" in job.stdout and "result" not in job.stdout
    assert "Segmentation fault" in job.stderr
