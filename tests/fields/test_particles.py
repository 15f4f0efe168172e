"""Grid.owner, migrate and assert_same."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from field_cases import compare_transformed
from jobs import TRANSPORTS
from ranks_data import assert_same

import rankwise as rw

FAILS = jax.errors.JaxRuntimeError


def next_line():
    return f"test_particles.py:{inspect.currentframe().f_back.f_lineno + 1}"


@pytest.mark.ranks(3)
def test_owner():
    index = np.array([[0, 0], [9, 2], [3, 3], [0, 4], [1, -1], [2, 7], [-1, 6]], np.int8)
    grids = rw.Grid((1, 3), (True, False)), rw.Grid((1, 3), True)
    found = jax.jit(lambda at: [grids[0].owner(at, (200, 7)), grids[1].owner(at, (200, 2))])(index)
    assert [ranks.tolist() for ranks in found] == [[0, 0, 1, 1, -1, -1, 2], [0, 0, 1, 0, 1, 1, 0]]


@pytest.mark.slow
@pytest.mark.ranks(3)
def test_migrate_under_transformations():
    """The last rank has no row. The others' go to it, and come back swapped."""
    grid = rw.Grid(3)

    def call(x):
        x, count = rw.migrate(x, np.full(len(x), 2), capacity=3)
        back = jnp.where(jnp.arange(3) < count, jnp.array([1, 0, 0]), -1)
        return rw.migrate(jnp.cumsum(x, 0), back, capacity=[1, 1, 0][rw.rank()])[0]

    compare_transformed(call, lambda x: jnp.cumsum(x, 0)[::-1], (2, 2), grid.slices(2))


@pytest.mark.ranks(2, env=TRANSPORTS)
def test_migrate_under_vmap_and_after_its_errors():
    line = next_line()
    step = rw.jit(jax.vmap(lambda x, dest: rw.migrate(x, dest, capacity=4)))
    x = np.arange(8.0, dtype=np.float32).reshape(2, 4) + 10 * rw.rank()
    with pytest.raises(FAILS, match=rf"migrate\(\).* at {line} .*Pass capacity=7 or more"):
        step(x, np.array([[1, 1, 1, -1], [[0, 0, 0, 0], [0, 0, 0, 1]][rw.rank()]]))[0].tolist()
    for stray in (2, -2):
        with pytest.raises(FAILS, match=rf"at {line} .*dest on rank 1 .* Pass 0 to 1, or -1"):
            step(x, np.array([[0, 1, -1, -1], [0, 1, -1, stray * rw.rank()]]))[0].tolist()

    rows = [[[1, 11, 0, 0], [4, 7, 14, 17]], [[0, 3, 10, 13], [0, 0, 0, 0]]][rw.rank()]
    assert_same(
        step(x, np.array([[1, 0, -1, 1], [0, -1, -1, 0]])),
        (np.array(rows, np.float32), np.array([[2, 4], [4, 0]][rw.rank()], np.int32)),
    )


@pytest.mark.ranks(3)
def test_assert_same():
    line = next_line()
    guarded = rw.jit(jax.value_and_grad(lambda x, rest: rw.assert_same([x, rest])[0] ** 2))
    rest = {"key": jax.random.key(1), "odd": np.array([np.nan, (-1) ** rw.rank() * 0.0])}
    assert guarded(3.0, rest) == (9, 6)
    with pytest.raises(FAILS, match=rf"assert_same\(\) at {line} .*x\[0\] on rank 1 differs"):
        guarded(3.0 + 3e-7 * (rw.rank() == 1), rest)[0].tolist()
    with pytest.raises(FAILS, match=r"x\[1\]\['key'\] on rank 2 .* so do 1 more"):
        guarded(3.0, {"key": jax.random.key(rw.rank()), "odd": np.full(2, rw.rank(), float)})[
            0
        ].tolist()
    assert "callback" not in guarded.lower(3.0, rest).as_text()

    with pytest.raises(FAILS, match="x on rank 2 differs"):
        rw.assert_same(rw.rank() == 2)
    assert rw.assert_same(rest) is rest
