"""Grid and halo_exchange."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import TRANSPORTS
from ranks_data import assert_same, everyones

import rankwise as rw

FOUR = pytest.mark.ranks(4, env=[{"_RANKWISE_MAX_COUNT": "1000", **env} for env in TRANSPORTS])
SHAPES = {1: [(1,), (1, 1)], 4: [(4,), (2, 2), (1, 4), (2, 1, 2)]}


@FOUR
def test_layout():
    grid, r = rw.Grid((-1, -1), periodic=(True, False)), rw.rank()
    assert (grid.shape, grid.coords) == ((2, 2), divmod(r, 2))
    assert grid.neighbour(0, 1) == grid.neighbour(0, -1) == (r + 2) % 4
    assert grid.neighbour(1, 1) == (None if r % 2 else r + 1)
    assert grid.slices((5, 3)) == (
        [slice(0, 3), slice(3, 5)][r // 2],
        [slice(0, 2), slice(2, 3)][r % 2],
    )

    column = grid.sub([0])
    assert (column.shape, column.periodic, column.coords) == ((2,), (True,), (r // 2,))
    assert rw.allgather(r, comm=column.comm).tolist() == [r % 2, r % 2 + 2]
    column.comm.free()

    whole = everyones((5, 3, 2))[0]
    assert_same(grid.gather(whole[grid.slices((5, 3))], (5, 3)), whole)


def check_halo(data):
    shape = data.draw(st.sampled_from(SHAPES[rw.size()]))
    periodic = [data.draw(st.booleans()) for _ in shape]
    widths = [data.draw(st.integers(0, 2)) for _ in shape]
    lengths = [2 * ranks + data.draw(st.integers(0, 3)) for ranks in shape]
    grid, untouched = rw.Grid(shape, periodic), -100 - rw.rank()
    block = grid.slices(lengths)

    def before_and_after(whole):
        rest = [(0, 0)] * (whole.ndim - len(shape))
        before = np.pad(whole[block], [(w, w) for w in widths] + rest, constant_values=untouched)
        for axis, (width, wraps) in enumerate(zip(widths, periodic, strict=True)):
            pad = [(width, width) if other == axis else (0, 0) for other in range(whole.ndim)]
            whole = (
                np.pad(whole, pad, "wrap")
                if wraps
                else np.pad(whole, pad, constant_values=untouched)
            )
        return before, whole[
            tuple(slice(s.start, s.stop + 2 * w) for s, w in zip(block, widths, strict=True))
        ]

    fields = [
        everyones(lengths)[0],
        everyones((*lengths, 3), seed=1)[0],
        everyones(lengths, np.int32)[0],
    ]
    before, after = zip(*map(before_and_after, fields), strict=True)
    assert_same(jax.jit(lambda u: rw.halo_exchange(u, grid, widths))(before), after)


@FOUR
@settings(max_examples=12)
@given(st.data())
def test_halo_against_padding_the_whole_array(data):
    check_halo(data)


@pytest.mark.ranks(1)
@settings(max_examples=6)
@given(st.data())
def test_halo_on_one_rank(data):
    check_halo(data)


@FOUR
def test_gradient_of_a_stencil_equals_that_on_the_whole_array():
    grid, whole = rw.Grid((2, 2), periodic=True), everyones((5, 7))[0]

    def energy(u):
        return jnp.sum(jnp.sin(u[1:-1, 1:-1] * u[2:, 2:]) * u[:-2, 1:-1])

    expected = jax.jit(jax.grad(lambda u: energy(jnp.pad(u, 1, "wrap"))))(whole)
    actual = jax.jit(jax.grad(lambda u: energy(rw.halo_exchange(jnp.pad(u, 1), grid))))(
        whole[grid.slices((5, 7))]
    )
    assert_same(actual, np.asarray(expected)[grid.slices((5, 7))], 1e-5)


@pytest.mark.ranks(2)
def test_a_pytree_is_one_message_for_each_axis(capsys):
    rw.set_logging(True)
    try:
        rw.halo_exchange([jnp.ones((4, 5)), jnp.ones((4, 5, 2))], rw.Grid((2, 1), periodic=True))
    finally:
        rw.set_logging(False)
    assert [line.split()[-2] for line in capsys.readouterr().out.splitlines()] == ["18", "24"]


@pytest.mark.ranks(2)
def test_a_loop_updates_in_place_and_checkpoint_saves_strips():
    grid, u = rw.Grid((2, 1), periodic=True), jnp.ones((256, 256))

    def loop(u):
        return jax.lax.fori_loop(0, 10, lambda _, u: rw.halo_exchange(u, grid), u)

    compiled = jax.jit(loop, donate_argnums=0).lower(u).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < u.nbytes / 8

    def steps(u):
        for _ in range(10):
            u = jnp.sin(rw.halo_exchange(u, grid))
        return u

    saved = jax.tree.leaves(jax.eval_shape(lambda u: jax.vjp(jax.checkpoint(steps), u)[1], u))
    assert sum(leaf.size for leaf in saved) < 1.2 * u.size


@pytest.mark.ranks(2, env=TRANSPORTS)
def test_blocks_that_do_not_fit_each_other_are_an_error():
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=r"sent .* bytes where (8|12) were expected"
    ):
        rw.halo_exchange(jnp.ones((3, 4 + rw.rank())), rw.Grid((2, 1))).block_until_ready()
