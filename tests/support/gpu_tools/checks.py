"""Checks that hold on every platform. They are eager, and so compile once for all worlds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from call_table import TABLE
from ranks_data import assert_same, everyones, own

import rankwise as rw

BATCH = 37  # With pieces of about a hundred bytes, every call has several and a short last one.
LONG = 100_003  # Several rounds of the shared window.


@jax.jit
def _meanings(xs):
    return {name: jax.vmap(row.meaning, 1, 1)(xs)[rw.rank()] for name, row in TABLE.items()}


def every_call(seed):
    xs = everyones((BATCH, rw.size(), 2), seed=seed)
    results = {name: jax.vmap(row.call)(own(xs)) for name, row in TABLE.items()}
    assert_same(results, _meanings(xs), 1e-5)


def long_arrays(seed):
    xs = everyones((rw.size(), LONG), np.int32, seed)
    x, total, rank = jnp.asarray(own(xs)), xs.sum(0, np.int32), rw.rank()
    assert_same(rw.allreduce(x), total)
    assert_same(rw.allreduce(x, "prod"), xs.prod(0, np.int32))
    assert_same(rw.reduce(x, "max", root=0), xs.max(0) * (rank == 0))
    assert_same(rw.bcast(x, rw.size() - 1), xs[-1])
    assert_same(rw.allgather(x), xs)
    assert_same(rw.reduce_scatter(x), total[rank])
    assert_same(rw.alltoall(x), xs[:, rank])
    assert_same(rw.shift(x), xs[rank - 1])
    assert_same(x, own(xs))


def random_counts(seed):
    """Parts that begin and end anywhere in a piece, or are empty."""
    n, rank, rows = rw.size(), rw.rank(), 90 * rw.size()
    rng = np.random.default_rng(seed)
    for _ in range(10):
        counts = rng.integers(0, 90, (n, n), np.int32) * (rng.random((n, n)) < 0.7)
        xs = rng.integers(1, 256, (n, rows, 3), np.uint8)
        ends = counts.cumsum(1)
        parts = [xs[s, ends[s, rank] - counts[s, rank] : ends[s, rank]] for s in range(n)]
        expected = np.concatenate([*parts, np.zeros_like(xs[0])])[:rows]
        assert_same(
            rw.alltoallv(xs[rank], counts[rank], capacity=rows), (expected, counts[:, rank])
        )


def odd_cases(seed):
    n, rank = rw.size(), rw.rank()
    xs = everyones((BATCH, 3), seed=seed)
    backwards = jax.linear_transpose(rw.prefix, own(xs))(own(xs))[0]
    assert_same(backwards, xs[rank:].sum(0), 1e-5)
    exclusive = jax.linear_transpose(lambda x: rw.prefix(x, exclusive=True), own(xs))(own(xs))[0]
    assert_same(exclusive, xs[rank + 1 :].sum(0), 1e-5)
    assert_same(rw.sendrecv(own(xs), dest=rank, source=rank), own(xs))
    assert_same(rw.allreduce(np.zeros((0, 3), np.float32)), np.zeros((0, 3), np.float32))
    halves = xs.astype(jnp.bfloat16)
    assert_same(rw.bcast(own(halves), 0), halves[0])
    xs[-1, 5, 1] = np.nan
    assert_same(rw.allreduce(own(xs), "max"), xs.max(0))
    rw.send(own(xs), (rank + 1) % n, tag=40 + rank)
    y, status = rw.recv(own(xs), rw.ANY_SOURCE, tag=rw.ANY_TAG, status=True)
    assert_same(y, xs[rank - 1])
    assert (status.source, status.tag) == ((rank - 1) % n, 40 + (rank - 1) % n)
    rw.barrier()


def errors(seed):
    """They arrive as exceptions that name the caller's line, and the job goes on."""
    n, xs = rw.size(), everyones((BATCH, 3), seed=seed)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"checks.py:\d+.*dest=99 is not one of"):
        jax.block_until_ready(
            jax.vmap(lambda x, to: rw.sendrecv(x, dest=to, source=None))(
                own(xs), np.full(BATCH, 99)
            )
        )
    with pytest.raises(jax.errors.JaxRuntimeError, match="but its capacity is 1"):
        rw.alltoallv(own(xs), np.full(n, 2, np.int32), capacity=1)[0].block_until_ready()
    assert_same(rw.bcast(own(xs), 0), xs[0])


EVERYWHERE = (every_call, random_counts, odd_cases, errors, long_arrays)
