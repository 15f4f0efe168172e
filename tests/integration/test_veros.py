"""A real client of mpi4jax, unmodified. `.ci/run veros` makes the environment and runs this."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
from jobs import rankwise_command, run_command

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("veros"), reason="needs Veros: .ci/run veros"),
]


def five_steps(ranks, folder):
    program, result = Path(__file__).with_name("veros_acc.py"), folder / f"{ranks}.npz"
    command = rankwise_command("run", "-n", ranks, "--mpi4jax", "notoken", program, 5, result)
    job = run_command(command, timeout=900, cwd=folder)
    assert job.status == 0, job.stderr
    return dict(np.load(result))


def test_two_ranks_agree_with_one_process(tmp_path):
    alone, shared = five_steps(1, tmp_path), five_steps(2, tmp_path)
    assert Path(str(shared["library"])).name == "mpi4jax.py"
    for name in alone.keys() - {"seconds", "library"}:
        expected, found = alone[name][2:-2, 2:-2], shared[name][2:-2, 2:-2]  # without the halo
        scale = np.abs(expected).max()
        assert 0 < scale < np.inf, name
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-9 * scale, err_msg=name)
