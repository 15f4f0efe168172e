"""Seeded random shapes and grids on 1 to 6 ranks, against NumPy and one process's gradients.

`RANKWISE_TEST_SEEDS=20` runs more of them.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from field_cases import cells_of, check_halos, random_array, random_grid
from ranks_data import assert_same

import rankwise as rw

pytestmark = [pytest.mark.slow, pytest.mark.ranks(6, timeout=300)]
LENGTHS = [1, 2, 3, 4, 5, 6, 7, 12, 13]


@pytest.fixture(params=range(int(os.environ.get("RANKWISE_TEST_SEEDS", 1))))
def seed(request):
    return request.param


@pytest.fixture(params=[6, 5, 4, 3], ids=["6", "5+1", "4+2", "3+3"])
def team(request, seed):
    """A communicator of some of the ranks, and a generator that is equal on all of them."""
    first = rw.rank() < request.param
    comm = rw.world().split(int(first))
    yield comm, np.random.default_rng([seed, request.param, first])
    comm.free()


def test_fft(team):
    comm, rng = team
    ndim, real, wide = rng.choice([2, 3, 3, 4]), rng.random() < 0.6, rng.random() < 0.5
    grid = random_grid(rng, rng.choice([1, ndim - 1, ndim - 1]), comm)
    shape = tuple(rng.choice(LENGTHS, ndim).tolist())
    plan, cells = rw.FFT(grid, shape, real=real), cells_of(grid, shape, comm.rank)
    complex_type = np.complex128 if wide else np.complex64
    whole = random_array(shape, np.finfo(complex_type).dtype if real else complex_type)
    spectrum = (np.fft.rfftn if real else np.fft.fftn)(whole).astype(complex_type)
    weights = random_array(spectrum.shape, complex_type, 1)

    # The transpose of the complex transform is itself. The real one drops modes first.
    padded = np.zeros(shape, complex_type)
    padded[..., : weights.shape[-1]] = weights
    gradient = np.fft.fftn(padded).real if real else np.fft.fftn(padded)

    @rw.jit
    def run(block, weights):
        y, pullback = jax.vjp(plan.forward, block)
        return y, plan.inverse(y), pullback(weights)[0]

    with jax.enable_x64(bool(wide)):
        actual = run(whole[cells], weights[plan.slices])
    expected = spectrum[plan.slices], whole[cells], gradient.astype(whole.dtype)[cells]
    assert_same(actual, expected, 1e-11 if wide else 2e-4)
    rw.flush()
    covered = np.zeros(spectrum.shape, int)
    for part in comm.mpi.allgather(plan.slices):
        covered[part] += 1
    assert (covered == 1).all()


def test_redistribute_owner_and_files(team, tmp_path):
    comm, rng = team
    shape = tuple(rng.choice(LENGTHS, 3).tolist())
    source, dest = (random_grid(rng, rng.integers(1, 4), comm) for _ in range(2))
    old, new = (cells_of(grid, shape, comm.rank) for grid in (source, dest))
    whole, weights = random_array(shape), random_array(shape, seed=1)
    owners = np.empty(shape[: len(dest.shape)], np.int32)
    for rank in range(comm.size):
        owners[cells_of(dest, shape, rank)] = rank

    @rw.jit
    def run(block, weights, index):
        y, pullback = jax.vjp(lambda x: rw.redistribute(x, shape, source, dest), block)
        return y, pullback(weights)[0], dest.owner(index, shape)

    actual = run(whole[old], weights[new], np.moveaxis(np.indices(owners.shape), 0, -1))
    assert_same(actual, (whole[new], weights[old], owners))
    rw.flush()
    path = comm.mpi.bcast(tmp_path / "u.npy")
    source.save(path, whole[old], shape)
    assert_same((np.load(path), dest.load(path)), (whole, whole[new]))


def test_halos(team):
    comm, rng = team
    ndim = rng.integers(1, 4)
    grid = random_grid(rng, ndim, comm, rng.random(ndim) < 0.4)
    widths = rng.integers(0, 3, ndim).tolist()
    lengths = [max(w, 1) * n + rng.integers(3) for w, n in zip(widths, grid.shape, strict=True)]
    fills = [[None, 3, "edge", "reflect", "symmetric"][rng.integers(5)] for _ in widths]
    check_halos(grid, lengths, widths, rng.permutation(ndim + 1)[:ndim].tolist(), fills)


def test_migrate_and_solve(team):
    comm, rng = team
    counts = rng.choice([0, 1, 3, 4], comm.size).tolist()
    counts[rng.integers(comm.size)] += 1
    n, start = sum(counts), sum(counts[: comm.rank])
    rows = slice(start, start + counts[comm.rank])
    x, dest = random_array(n), rng.integers(-1, comm.size, n)
    name = rng.choice(["cg", "bicgstab", "gmres"])
    noise = random_array((n, n)) / np.float32(2 * np.sqrt(n))
    matrix = (noise @ noise.T if name == "cg" else noise) + 2 * np.eye(n, dtype=np.float32)

    def loss(b, matrix):
        A = lambda v: matrix @ rw.allgatherv(v, counts, comm=comm)  # noqa: E731
        y, _ = getattr(rw.linalg, name)(A, b, tol=1e-6, comm=comm)
        (y, ids), count = rw.migrate((y, np.arange(n)[rows]), dest[rows], capacity=n, comm=comm)
        return jnp.sum(y * (comm.rank + 1)), (y, ids, count)

    actual = rw.jit(jax.grad(loss, (0, 1), has_aux=True))(x[rows], matrix[rows])
    y = np.linalg.solve(matrix, x)
    adjoint = np.linalg.solve(matrix.T, (dest + 1).astype(np.float32))
    ids = np.flatnonzero(dest == comm.rank).astype(np.int32)
    arrived = [np.pad(values, (0, n - len(ids))) for values in (y[ids], ids)]
    expected = (adjoint[rows], -np.outer(adjoint, y)[rows]), (*arrived, np.int32(len(ids)))
    assert_same(actual, expected, 1e-3)
