"""The collectives' values, against NumPy and against `vmap` with `lax` collectives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jobs import TRANSPORTS
from ranks_data import assert_same, everyones, own

import rankwise as rw

pytestmark = pytest.mark.ranks(2)

INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
NARROW = [np.float16, jnp.bfloat16, jnp.float8_e4m3fn]
FLOATS, COMPLEX = [np.float32, np.float64], [np.complex64, np.complex128]
ALL = [np.bool_, jnp.int4, *INTEGERS, *NARROW, *FLOATS, *COMPLEX]


def of_every(dtypes, shape):
    return {
        np.dtype(dtype).name: everyones(shape, dtype, seed) for seed, dtype in enumerate(dtypes)
    }


def reduced(op, rows):
    """The reduction over axis 0, in the dtype that the contract gives."""
    if op in ("any", "all"):
        return getattr(np, op)(rows != 0, axis=0)
    dtype = np.int32 if op == "sum" and rows.dtype == np.bool_ else rows.dtype
    wide = rows.astype(np.float32) if rows.dtype in NARROW else rows
    return getattr(np, op)(wide.astype(np.int8) if dtype == jnp.int4 else wide, axis=0).astype(
        dtype
    )


def check_op(op, dtypes):
    rows = of_every(dtypes, (67,))  # Long enough for vector code, with a remainder.
    for values in rows.values():
        values[1, ::5] = 0
    with jax.enable_x64():
        actual = jax.jit(lambda x: rw.allreduce(x, op))(own(rows))
    assert_same(actual, {name: reduced(op, values) for name, values in rows.items()}, 1e-6)


@pytest.mark.ranks(3, env=TRANSPORTS)
@pytest.mark.parametrize("op", ["sum", "prod", "max", "min", "any", "all"])
def test_every_op_on_every_dtype(op):
    unordered = COMPLEX if op in ("max", "min") else []
    check_op(op, [np.bool_] if op in ("any", "all") else [t for t in ALL if t not in unordered])


@pytest.mark.parametrize("op", ["any", "all"])
def test_logical_ops_take_the_truth_of_every_dtype(op):
    """That happens before the transport, which sees only bool."""
    check_op(op, ALL)


def check_collectives(items):
    n, r, last = rw.size(), rw.rank(), rw.size() - 1
    rows = everyones((n, items), np.int32)
    total = rows.sum(0, dtype=np.int32)

    @jax.jit
    def calls(x, row):
        return {
            "allreduce": rw.allreduce(row),
            "bcast": rw.bcast(row, last),
            "reduce": rw.reduce(row, root=last),
            "prefix": rw.prefix(row),
            "exclusive": rw.prefix(row, exclusive=True),
            "allgather": rw.allgather(row),
            "reduce_scatter": rw.reduce_scatter(x),
            "gather": rw.gather(row, last),
            "scatter": rw.scatter(x, last),
            "alltoall": rw.alltoall(x),
            "shift": rw.shift(row, 2),
        }

    x, row = jax.device_put((rows[r], rows[r, 0]))
    expected = {
        "allreduce": total[0],
        "bcast": rows[last, 0],
        "reduce": total[0] * (r == last),
        "prefix": rows[: r + 1, 0].sum(0, dtype=np.int32),
        "exclusive": rows[:r, 0].sum(0, dtype=np.int32),
        "allgather": rows[:, 0],
        "reduce_scatter": total[r],
        "gather": rows[: n * (r == last), 0],
        "scatter": rows[last, r],
        "alltoall": rows[:, r],
        "shift": rows[(r - 2) % n, 0],
    }
    assert_same(calls(x, row), expected)
    assert_same((x, row), (rows[r], rows[r, 0]))


every_size = pytest.mark.parametrize("items", [0, 1, 8, 9, 2048, 32768, 32769, 100_003])


@pytest.mark.ranks(2, 3, env=TRANSPORTS)
@every_size
def test_sizes_around_the_chunks(items):
    check_collectives(items)


@pytest.mark.ranks(1)
@every_size
def test_one_rank(items):
    """It has no shared memory under either setting."""
    check_collectives(items)


@pytest.mark.ranks(4, env=[{"_RANKWISE_MAX_COUNT": "1000", **env} for env in TRANSPORTS])
@pytest.mark.parametrize("items", [249, 2501, 70_001])
def test_four_ranks_and_counts_beyond_mpis_limit(items):
    check_collectives(items)
    rows, r = everyones((items,), np.int32), rw.rank()

    @jax.jit
    def messages(x):
        y = rw.sendrecv(x, dest=(r + 1) % 4, source=(r - 1) % 4)
        return y, *rw.wait((rw.irecv(x, r ^ 1), rw.isend(x, r ^ 1), rw.iallreduce(x)))

    assert_same(messages(rows[r]), (rows[r - 1], rows[r ^ 1], None, rows.sum(0, dtype=np.int32)))


@pytest.mark.slow
@pytest.mark.ranks(2, env=TRANSPORTS, timeout=600)
def test_more_than_two_billion_elements():
    """The time goes into page faults, so operands are donated and checked a row at a time."""
    period, other = np.tile(np.arange(251, dtype=np.uint8), 1024), 1 - rw.rank()
    shape = (2**31 // period.size + 1, period.size)

    def holds(y, factor, shift):
        expected = (period * np.uint8(factor) + np.uint8(shift)).tobytes()
        return y.shape == shape and all(row.tobytes() == expected for row in np.asarray(y))

    x = jax.jit(lambda row: jnp.broadcast_to(row, shape))(period + np.uint8(rw.rank()))
    y = rw.sendrecv(x, dest=other, source=other)
    assert holds(y, 1, other)
    assert holds(jax.jit(rw.bcast, donate_argnums=0)(y), 1, 1)
    assert holds(jax.jit(rw.allreduce, donate_argnums=0)(x), 2, 1)


@pytest.mark.ranks(2, env=TRANSPORTS)
def test_moving_every_dtype_and_keys_in_one_pytree():
    n, r = rw.size(), rw.rank()
    rows = of_every(ALL, (n, 3)) | {"second": everyones((n, 2, 2)), "empty": everyones((n, 0))}
    rows["keys"] = everyones((n, 2, 2), np.uint32)

    @jax.jit
    def calls(x):
        x = x | {"keys": jax.random.wrap_key_data(x["keys"])}
        results = rw.bcast(x, 1), rw.allgather(x), rw.alltoall(x), rw.scatter(x, 1)
        assert {y["keys"].dtype for y in results} == {x["keys"].dtype}
        return [y | {"keys": jax.random.key_data(y["keys"])} for y in results]

    expected = [lambda a: a[1], lambda a: a, lambda a: a[:, r], lambda a: a[1, r]]
    with jax.enable_x64():
        assert_same(calls(own(rows)), [jax.tree.map(take, rows) for take in expected])


# (axis or split_axis, concat_axis, tiled)
AXES = [(0, 2, False), (-2, 1, False), (2, -3, False), (-3, 1, True), (1, 1, True), (-1, 0, True)]


def operands_for_axes(first, tiled, n=3):
    shapes = [[n, 2, 4, 5], [n, 1, 3, 2]]
    for shape in shapes:
        shape[1 + first % 3] = n * (1 + tiled)
    return [np.random.default_rng(0).integers(0, 999, shape, np.int32) for shape in shapes]


def along_axes(rows, first, second, tiled):
    """`allgather`, `reduce_scatter` and `alltoall` in NumPy, with a row for each rank."""
    join = np.concatenate if tiled else np.stack

    def blocks(x):
        return np.split(x, len(rows), first) if tiled else list(np.moveaxis(x, first, 0))

    received = zip(*map(blocks, rows), strict=True)
    return (
        np.stack([join(list(rows), first)] * len(rows)),
        np.stack(blocks(rows.sum(0, rows.dtype))),
        np.stack([join(parts, second) for parts in received]),
    )


@pytest.mark.ranks(3)
def test_axes():
    def calls(x, first, second, tiled):
        return (
            rw.allgather(x, axis=first, tiled=tiled),
            rw.reduce_scatter(x, axis=first, tiled=tiled),
            rw.alltoall(x, first, second, tiled=tiled),
        )

    rows = [operands_for_axes(first, tiled) for first, _, tiled in AXES]
    actual = jax.jit(lambda xs: [calls(x, *case) for x, case in zip(xs, AXES, strict=True)])(
        own(rows)
    )
    for found, leaves, case in zip(actual, rows, AXES, strict=True):
        expected = [along_axes(leaf, *case) for leaf in leaves]
        assert_same(list(zip(*found, strict=True)), own(expected))


@pytest.mark.ranks(1)
def test_the_oracle_for_axes_is_what_lax_does():
    def calls(x, first, second, tiled):
        return (
            lax.all_gather(x, "r", axis=first % (3 + (not tiled)), tiled=tiled),
            lax.psum_scatter(x, "r", scatter_dimension=first % 3, tiled=tiled),
            lax.all_to_all(x, "r", first % 3, second % 3, tiled=tiled),
        )

    rows = [operands_for_axes(first, tiled)[0] for first, _, tiled in AXES]
    mapped = jax.vmap(
        lambda xs: [calls(x, *case) for x, case in zip(xs, AXES, strict=True)], axis_name="r"
    )
    expected = [along_axes(leaf, *case) for leaf, case in zip(rows, AXES, strict=True)]
    assert_same(jax.jit(mapped)(rows), expected)


@pytest.mark.ranks(1, 2)
def test_sum_and_mean_promote_as_lax_does():
    rows = of_every([np.bool_, np.int8, np.int32, np.float32, np.complex64], (5,))
    theirs = jax.vmap(lambda x: (lax.psum(x, "r"), lax.pmean(x, "r")), axis_name="r")
    expected = tuple(
        {name: op(rows[name], axis=0).astype(types[name].dtype) for name in rows}
        for op, types in zip((np.sum, np.mean), jax.eval_shape(theirs, rows), strict=True)
    )
    actual = jax.jit(lambda x: (rw.allreduce(x), rw.allreduce(x, "mean")))(own(rows))
    assert_same(actual, expected, 1e-6)


@pytest.mark.ranks(3, env=TRANSPORTS)
def test_half_precision_rounds_once():
    bigs = {np.float16: 2048, jnp.bfloat16: 256}  # big + 1 rounds back to big.
    x = [np.asarray([big, 1, 1][rw.rank()], dtype) for dtype, big in bigs.items()]
    sums = [np.asarray(big + 2, dtype) for dtype, big in bigs.items()]
    largest = [np.asarray(jnp.finfo(np.float16).max, dtype) for dtype in bigs]

    @jax.jit
    def calls(x, largest):
        return rw.allreduce(x), rw.wait(rw.iallreduce(x)), rw.allreduce(largest, "mean")

    assert_same(calls(x, largest), (sums, sums, largest))


@pytest.mark.ranks(2, 3, env=TRANSPORTS)
def test_nan_propagates_and_all_ranks_get_the_same_bits():
    n, rows = rw.size(), everyones((5000,))
    rows[np.arange(n), np.arange(n)] = np.nan
    rows[:, n], rows[0, n] = 0.0, -0.0
    ops = ("max", "min", "sum", "prod")
    results = jax.device_get(jax.jit(lambda x: {op: rw.allreduce(x, op) for op in ops})(own(rows)))
    assert_same(results, {op: getattr(np, op)(rows, axis=0) for op in ops}, 1e-6)
    assert not np.signbit(results["max"][n]) and np.signbit(results["min"][n])
    assert_same(rw.prefix(own(rows), "max"), rows[: rw.rank() + 1].max(0))
    rw.flush()
    bits = b"".join(np.asarray(y).tobytes() for y in results.values())
    assert len(set(rw.world().mpi.allgather(bits))) == 1


def test_exclusive_prefix_starts_with_the_identity():
    x = np.float32(3), np.int32(3), np.True_
    expected = {
        "sum": (0, 0, 0),
        "prod": (1, 1, True),
        "max": (-np.inf, -(2**31), False),
        "min": (np.inf, 2**31 - 1, True),
        "any": (False, False, False),
        "all": (True, True, True),
    }
    calls = jax.jit(lambda x: {op: rw.prefix(x, op, exclusive=True) for op in expected})
    actual = jax.device_get(calls(x))
    for op, identity in expected.items():
        passed_on = (True,) * 3 if op in ("any", "all") else (3, 3, 1)
        assert tuple(actual[op]) == (passed_on if rw.rank() else identity), op


@pytest.mark.ranks(3, env=TRANSPORTS)
def test_ops_of_mpi():
    from mpi4py import MPI

    rows = everyones((9,), np.int32) % 3
    expected = {
        "BAND": np.bitwise_and.reduce(rows),
        "BOR": np.bitwise_or.reduce(rows),
        "BXOR": np.bitwise_xor.reduce(rows),
        "LAND": np.logical_and.reduce(rows).astype(np.int32),
        "LXOR": np.logical_xor.reduce(rows).astype(np.int32),
        "MIN": rows.min(0),
    }
    actual = jax.jit(lambda x: {name: rw.allreduce(x, getattr(MPI, name)) for name in expected})(
        own(rows)
    )
    assert_same(actual, expected)

    def first_nonzero(left, right, datatype):
        a, b = np.frombuffer(left, np.int32), np.frombuffer(right, np.int32)
        b[:] = np.where(a != 0, a, b)

    op = MPI.Op.Create(first_nonzero, commute=False)
    assert_same(rw.allreduce(own(rows), op), rows[(rows != 0).argmax(0), np.arange(9)])
    with pytest.raises(NotImplementedError, match=r"user-defined op.*cannot be differentiated"):
        jax.grad(lambda x: rw.allreduce(x, op))(1.0)


def test_python_scalars_stay_weak():
    n = rw.size()
    assert jax.device_get(rw.allreduce((1, 2.5, True, 1j, 2))) == (n, 2.5 * n, n, n * 1j, 2 * n)
    for y in (rw.allreduce(1.0), rw.bcast([1.0, 2.0])[1], jax.jit(lambda: rw.allreduce(1.0))()):
        assert jnp.result_type(y, jnp.bfloat16) == jnp.bfloat16
    assert rw.allreduce({}) == {}


def test_many_leaves_under_vmap_and_grad():
    rows = [everyones((2, seed % 4, 3), seed=seed) for seed in range(20)]

    def check(call, meaning):
        def with_cotangents(f, xs):
            ys, pullback = jax.vjp(jax.vmap(f, -1, -1), xs)
            return ys, pullback(xs)

        expected = jax.jit(lambda xs: with_cotangents(lambda x: list(map(meaning, x)), xs))(rows)
        assert_same(
            jax.jit(lambda x: with_cotangents(call, x))(own(rows)), own(jax.device_get(expected))
        )

    other = 1 - rw.rank()
    check(rw.alltoall, lambda xs: xs.swapaxes(0, 1))
    check(lambda x: rw.sendrecv(x, dest=other, source=other), lambda xs: xs[::-1])
    assert_same(rw.allreduce(own(rows), "mean"), [leaf.mean(0) for leaf in rows])


def test_ranks_may_batch_along_different_axes():
    rows = everyones((3, 3))
    assert_same(jax.vmap(rw.allreduce, in_axes=rw.rank())(own(rows)), rows[0] + rows[1].T)


def test_a_pytree_is_one_message_for_each_dtype(capsys):
    tree = [jnp.ones(2), jnp.ones((3, 1), int), {"a": jnp.ones((2, 2)), "b": jnp.ones(4, int)}]
    rw.set_logging(True)
    try:
        jax.jit(rw.allreduce)(tree)
    finally:
        rw.set_logging(False)
    rw.allreduce(tree)
    rw.flush()
    line = f"r{rw.rank()} | MPI_Allreduce with {{}} items\n"
    assert capsys.readouterr().out == line.format(6) + line.format(7)


@pytest.mark.ranks(2, env=TRANSPORTS)
def test_the_transport_follows_the_setting():
    import os

    from rankwise import _comm
    from rankwise._core import native

    state = native.comm_state(_comm.resolve(None).slot)
    assert state.shared_memory == ("RANKWISE_SHM" not in os.environ)


@pytest.mark.ranks(3, env=TRANSPORTS)
@pytest.mark.parametrize(
    ("counts", "root"), [([0, 0, 0], 0), ([1, 20_000, 0], 2), ([20_000, 2, 20_000], 1)], ids=str
)
def test_ragged(counts, root):
    r, edges = rw.rank(), np.cumsum([0, *counts])
    whole = [everyones((edges[-1], 2))[0], everyones((edges[-1],), seed=1)[0]]
    mine = [leaf[edges[r] : edges[r + 1]] for leaf in whole]

    @jax.jit
    def calls(mine, whole):
        gathered, pullback = jax.vjp(lambda x: rw.allgatherv(x, counts), mine)
        scattered = rw.scatterv(whole if r == root else mine, counts, root)
        return gathered, rw.gatherv(mine, counts, root), scattered, pullback(whole)[0]

    on_root = [leaf[: len(leaf) * (r == root)] for leaf in whole]
    assert_same(calls(mine, whole), (whole, on_root, mine, [3 * leaf for leaf in mine]), 1e-6)


@pytest.mark.ranks(1, 3, env=TRANSPORTS)
def test_alltoallv_with_counts_known_at_run_time():
    n, r, most = rw.size(), rw.rank(), 15_000
    rows = everyones((n * most, 2), np.int32)
    exchange = jax.jit(lambda x, counts: rw.alltoallv(x, counts, capacity=n * most))

    def expected(counts):
        starts = np.cumsum(counts, axis=1) - counts
        parts = [rows[s, starts[s, r] :][: counts[s, r]] for s in range(n)]
        zeros = np.zeros((n * most - counts[:, r].sum(), 2), np.int32)
        return np.concatenate([*parts, zeros]), counts[:, r]

    choices = np.random.default_rng(0).choice([0, 1, 7, most], (6, n, n)).astype(np.int32)
    for counts in choices:
        assert_same(exchange(rows[r], counts[r]), expected(counts))
    batched = jax.vmap(exchange, (None, 0))(rows[r], choices[:2, r])
    assert_same(batched, jax.tree.map(lambda *a: np.stack(a), *map(expected, choices[:2])))


@pytest.mark.ranks(2, env=TRANSPORTS)
@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([0, 3], "rank 1 would receive 4 rows, but its capacity is 3"),
        ([3, 2], "counts adds up to 5 on rank 0, but x has only 4 rows"),
        ([-1, 0], "counts holds -1 on rank 0"),
    ],
)
def test_a_fault_in_alltoallv_is_an_error_on_every_rank(counts, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        rw.alltoallv(jnp.ones(4), [0, 1] if rw.rank() else counts, capacity=3)[
            0
        ].block_until_ready()
    assert rw.allreduce(1) == 2
