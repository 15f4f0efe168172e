"""What a user with another JAX sees. `.ci/installation` also tries a real JAX that is too old."""

import importlib
import runpy
import sys
import warnings

import jax
import pytest
from jobs import run_command


@pytest.fixture
def check(monkeypatch):
    """Runs the check of the import again, as if JAX had another version."""
    path = importlib.import_module("rankwise._jax.versions").__file__

    def with_version(version):
        monkeypatch.setattr(jax, "__version__", version)
        runpy.run_path(path)

    return with_version


def python(source):
    return run_command([sys.executable, "-W", "always::UserWarning", "-c", source])


@pytest.mark.parametrize("version", ["0.10.2", "0.11.0", "0.12.0rc1", "0.12.14.dev20270101"])
def test_the_tested_range_is_silent(check, version):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(version)
    assert not caught


@pytest.mark.parametrize("version", ["0.13.0", "0.100.0", "1.0.0"])
def test_a_newer_jax_gets_a_warning(check, version):
    with pytest.warns(UserWarning, match=f"^rankwise: JAX {version} is newer.*pip install"):
        check(version)


@pytest.mark.parametrize("version", ["0.10.1", "0.9.9", "0.4.38"])
def test_an_older_jax_is_refused(check, version):
    with pytest.raises(ImportError, match=f"^rankwise: JAX {version} cannot be used.*pip install"):
        check(version)


def test_the_warning_comes_once_and_calls_work():
    job = python(
        "import jax; jax.__version__ = '0.13.0'\n"
        "import rankwise as rw\n"
        "print(rw.allreduce(2.0), jax.jit(rw.shift)(3.0))"
    )
    assert (job.status, job.stdout) == (0, "2.0 3.0\n"), job.stderr
    assert job.stderr.count("rankwise: JAX 0.13.0 is newer") == 1


def test_a_jax_without_the_internals_is_refused():
    job = python(
        "import sys, jax; jax.__version__ = '0.14.0'\n"
        "del jax._src.dispatch; sys.modules['jax._src.dispatch'] = None\n"
        "from rankwise import allreduce"
    )
    assert job.status == 1
    last = job.stderr.splitlines()[-1]
    assert last.startswith("ImportError: rankwise: JAX 0.14.0 cannot be used")
    assert "jax._src.dispatch" in last
