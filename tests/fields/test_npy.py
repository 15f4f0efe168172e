"""Grid.save and Grid.load, against NumPy's own reader and writer."""

import contextlib
import errno
import os
import resource
from pathlib import Path

import jax
import numpy as np
import pytest
from field_cases import random_array
from jobs import run_job
from ranks_data import assert_same

import rankwise as rw
from rankwise._fields import npy


@pytest.fixture
def folder(tmp_path):
    """One folder for all ranks. Some MPI libraries take a colon for the end of a prefix."""
    rw.flush()
    shared = Path(rw.world().mpi.bcast(tmp_path), "at 12:30")
    shared.mkdir(exist_ok=True)
    return shared


def on_rank_0(write, *args):
    rw.barrier()
    if rw.rank() == 0:
        write(*args)
    rw.barrier()


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("ranks", "shape", "dtype"),
    [
        ((3,), (7, 2), np.float32),
        ((1, 3), (3, 2, 5), np.complex64),
        ((3, 1), (2, 4), np.bool_),
        ((3,), (4, 0), np.int16),
    ],
)
def test_numpy_reads_what_is_saved(folder, monkeypatch, ranks, shape, dtype):
    monkeypatch.setattr(npy, "_MOST_BYTES", 16)
    grid, whole = rw.Grid(ranks), random_array(shape, dtype)
    grid.save(folder / "u.npy", jax.device_put(whole[grid.slices(shape)]), shape[: len(ranks)])
    assert_same(np.load(folder / "u.npy"), whole)
    assert os.listdir(folder) == ["u.npy"]
    other = rw.Grid((1, 3))
    assert_same(other.load(str(folder / "u.npy")), whole[other.slices(shape)])


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("version", "dtype", "order"),
    [((1, 0), ">f4", "F"), ((2, 0), ">i2", "C"), ((3, 0), "<c8", "F")],
)
def test_what_numpy_writes_is_loaded(folder, version, dtype, order):
    whole = random_array((2, 5, 3), np.dtype(dtype).newbyteorder("="))

    def write():
        with open(folder / "u.npy", "wb") as file:
            np.lib.format.write_array(file, whole.astype(dtype, order), version)

    on_rank_0(write)
    alone = rw.world().split(rw.rank())
    for grid in (rw.Grid(3), rw.Grid((1, 3)), rw.Grid(1, comm=alone)):
        assert_same(grid.load(folder / "u.npy"), whole[grid.slices(whole.shape)])
    alone.free()


@pytest.mark.ranks(2)
def test_a_bad_file_is_one_error_on_every_rank(folder):
    def write():
        np.save(folder / "short.npy", np.ones(100))
        os.truncate(folder / "short.npy", 500)
        np.savez(folder / "archive.npz", np.ones(3))
        (folder / "empty.npy").touch()
        np.save(folder / "objects.npy", np.array([None, 1]))
        np.save(folder / "words.npy", np.array(["a", "b"]))
        np.save(folder / "scalar.npy", 1.0)
        np.save(folder / "wide.npy", np.array([1, 2**40]))

    on_rank_0(write)
    for name, kind, words in [
        ("missing.npy", FileNotFoundError, "No such file"),
        ("short.npy", ValueError, "500 bytes, fewer than its header promises"),
        ("archive.npz", ValueError, "no .npy file"),
        ("empty.npy", ValueError, "no .npy file"),
        ("objects.npy", ValueError, "no .npy file of numbers"),
        ("words.npy", TypeError, "dtype <U1"),
        ("scalar.npy", ValueError, "fewer axes"),
        ("wide.npy", ValueError, "on rank 1: .* jax_enable_x64"),
    ]:
        with pytest.raises(kind, match=rf"rankwise: Grid.load\(.*{name}.*{words}"):
            rw.Grid(2).load(folder / name)


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.ranks(2)
def test_a_failed_save_is_one_error_on_every_rank_and_keeps_the_old_file(folder):
    grid, path, r, block = rw.Grid(2), folder / "u.npy", rw.rank(), np.zeros(2, np.float32)
    grid.save(path, np.arange(2) + 2 * r, 4)
    with files_limited_to(1 << 20), pytest.raises(OSError, match="Make room") as caught:
        grid.save(path, np.zeros(1 << 18), 1 << 19)
    assert caught.value.errno == errno.EFBIG
    for arguments, kind, words in [
        ((path, np.zeros(2 + r), 4), ValueError, r"rank 1: block has shape \(3,\)"),
        ((path, block.astype([np.int32, np.float32][r]), 4), ValueError, r"float32\[4\].*int32"),
        ((folder / f"{r}.npy", block, 4), ValueError, "rank 1: path is"),
        ((path, {"u": block}, 4), TypeError, "holds one array"),
        ((path, block.astype(jax.numpy.bfloat16), 4), TypeError, "bfloat16"),
        ((folder, block, 4), ValueError, "is a folder"),
        ((folder / "no" / "u.npy", block, 4), FileNotFoundError, "every rank can reach"),
    ]:
        with pytest.raises(kind, match=rf"rankwise: Grid.save\(.*{words}"):
            grid.save(*arguments)
    with pytest.raises(RuntimeError, match="outside jit"):
        jax.jit(lambda u: grid.save(path, u, 4))(block)
    assert np.load(path).tolist() == [0, 1, 2, 3]
    assert os.listdir(folder) == ["u.npy"]


@pytest.mark.slow
def test_a_job_that_is_killed_in_a_save_leaves_the_old_file(tmp_path):
    np.save(tmp_path / "u.npy", np.arange(8))
    source = """
        import os, signal, sys
        import numpy as np
        import rankwise as rw
        from rankwise._fields import npy

        def move_and_die(*args):
            move(*args)
            os.kill(os.getpid(), signal.SIGKILL)

        move, npy._move, npy._MOST_BYTES = npy._move, move_and_die, 16
        rw.Grid(2).save(sys.argv[1], np.full(4, -1), 8)
    """
    assert run_job(source, 2, args=[tmp_path / "u.npy"]).status != 0
    assert np.load(tmp_path / "u.npy").tolist() == list(range(8))
    (partial,) = tmp_path.glob("u.npy.*.part")
    assert -1 in np.load(partial)
