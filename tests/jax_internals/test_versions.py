"""What a user with another JAX sees. `.ci/installation` also tries a real JAX that is too old."""

import sys
import tomllib
import warnings
from pathlib import Path

import jax
import pytest
from jobs import run_command

from rankwise._jax import versions


@pytest.fixture
def check(monkeypatch):
    """Runs the check of the import again, as if JAX had another version."""
    monkeypatch.setattr(versions, "NEWEST", "0.12.2")

    def with_version(version):
        monkeypatch.setattr(jax, "__version__", version)
        versions.check()

    return with_version


def test_the_range_is_the_one_that_pip_installs():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert f"jax>={versions.OLDEST},<={versions.NEWEST}" in project["project"]["dependencies"]


@pytest.mark.parametrize("version", ["0.10.2", "0.11.0", "0.12.0rc1", "0.12.2"])
def test_the_tested_range_is_silent(check, version):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(version)
    assert not caught


@pytest.mark.parametrize("version", ["0.12.3", "0.12.14.dev20270101", "0.100.0", "1.0.0"])
def test_a_newer_jax_gets_a_warning(check, version):
    with pytest.warns(UserWarning, match=f"^rankwise: JAX {version} is newer.*--check.*pip inst"):
        check(version)


@pytest.mark.parametrize("version", ["0.10.1", "0.9.9", "0.4.38"])
def test_an_older_jax_is_refused(check, version):
    with pytest.raises(ImportError, match=f"^rankwise: JAX {version} cannot be used.*pip install"):
        check(version)


def test_on_a_newer_jax_one_warning_comes_no_backend_starts_and_calls_work():
    source = (
        "import jax; jax.__version__ = '9.0.0'\n"
        "from rankwise import allreduce, shift\n"
        "jax.config.update('jax_num_cpu_devices', 3)\n"
        "print(allreduce(2.0), jax.jit(shift)(3.0), jax.device_count())"
    )
    job = run_command([sys.executable, "-W", "always::UserWarning", "-c", source])
    assert (job.status, job.stdout) == (0, "2.0 3.0 3\n"), job.stderr
    assert job.stderr.count("rankwise: JAX 9.0.0 is newer") == 1
