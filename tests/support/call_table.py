"""Every call, beside what it means as one function of all ranks' arrays.

A call maps this rank's array of shape `(size, 2)` to another of that shape. Its meaning maps the
stack of those arrays, and uses `jax.numpy` alone. To test a new call, add a row.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import rankwise as rw


class Row(NamedTuple):
    call: object
    meaning: object
    linear: bool = True


def ring(step):
    return (rw.rank() + step) % rw.size()


def chain(step):
    return rw.rank() + step if 0 <= rw.rank() + step < rw.size() else None


def last():
    return rw.size() - 1


def to_all(value, like):
    return jnp.broadcast_to(value, like.shape)


def on_last(value, like):
    return jnp.zeros_like(like).at[-1].set(value)


def along_chain(xs):
    return jnp.roll(xs, 1, 0).at[0].set(0)


def padded(rows):
    return jnp.pad(rows, [(0, rw.size() - len(rows)), (0, 0)])


def counts():
    """They add up to the number of ranks, and from two ranks on one of them is zero."""
    return [0, 2, *[1] * (rw.size() - 2)] if rw.size() > 1 else [1]


def joined(xs):
    return jnp.concatenate([x[:count] for x, count in zip(xs, counts(), strict=True)])


def cut(rows):
    return jnp.stack([padded(part) for part in jnp.split(rows, np.cumsum(counts())[:-1])])


def triangle(x):
    """Each rank sends one row to each rank from itself on."""
    return rw.alltoallv(x, (jnp.arange(rw.size()) >= rw.rank()).astype(int), capacity=rw.size())[0]


def triangle_meaning(xs):
    return jnp.stack(
        [padded(jnp.stack([xs[s, r - s] for s in range(r + 1)])) for r in range(len(xs))]
    )


def pipeline(x):
    y = rw.recv(x, chain(-1), tag=3)
    rw.send(x + y, chain(1), tag=3)
    return y


def send_then_recv(x):
    rw.send({"a": x[:, 0], "b": (jnp.arange(3), x[:, 1])}, ring(1))
    got = rw.recv({"a": x[:, 0], "b": (jnp.arange(3), x[:, 1])}, ring(-1))
    return jnp.stack([got["a"], got["b"][1] * got["b"][0][1]], axis=1)


def requests(x):
    incoming, outgoing = rw.irecv(x, ring(-1)), rw.isend(x, ring(1))
    return 2 * x + rw.wait([outgoing, incoming])[1]


def halo(x):
    return rw.halo_exchange(jnp.stack([x, 2 * x, 3 * x]), rw.Grid(-1)).sum(0)


def halo_meaning(xs):
    below, above = jnp.roll(2 * xs, 1, 0), jnp.roll(2 * xs, -1, 0)
    return below.at[0].set(xs[0]) + 2 * xs + above.at[-1].set(3 * xs[-1])


def prefixes(reduction, xs):
    return jnp.stack([reduction(xs[: rank + 1], axis=0) for rank in range(len(xs))])


TABLE = {
    "allreduce": Row(lambda x: rw.allreduce(x), lambda xs: to_all(xs.sum(0), xs)),
    "allreduce of a pytree": Row(
        lambda x: jnp.stack(rw.allreduce([x[:, 0], x[:, 1]], "mean"), axis=1),
        lambda xs: to_all(xs.mean(0), xs),
    ),
    "allreduce max": Row(lambda x: rw.allreduce(x, "max"), lambda xs: to_all(xs.max(0), xs), False),
    "allreduce prod": Row(
        lambda x: rw.allreduce(x, "prod"), lambda xs: to_all(xs.prod(0), xs), False
    ),
    "shared": Row(
        lambda x: rw.shared(rw.allreduce(x, replicated=True)), lambda xs: to_all(xs.sum(0), xs)
    ),
    "bcast": Row(lambda x: rw.bcast(x, last()), lambda xs: to_all(xs[-1], xs)),
    "reduce": Row(lambda x: rw.reduce(x, root=last()), lambda xs: on_last(xs.sum(0), xs)),
    "reduce min": Row(
        lambda x: rw.reduce(x, "min", root=last()), lambda xs: on_last(xs.min(0), xs), False
    ),
    "allgather": Row(lambda x: rw.allgather(x[0]), lambda xs: to_all(xs[:, 0], xs)),
    "reduce_scatter": Row(
        lambda x: to_all(rw.reduce_scatter(x), x), lambda xs: to_all(xs.sum(0)[:, None], xs)
    ),
    "reduce_scatter prod": Row(
        lambda x: to_all(rw.reduce_scatter(x, "prod"), x),
        lambda xs: to_all(xs.prod(0)[:, None], xs),
        False,
    ),
    "gather": Row(lambda x: padded(rw.gather(x[0], last())), lambda xs: on_last(xs[:, 0], xs)),
    "scatter": Row(
        lambda x: to_all(rw.scatter(x, last()), x), lambda xs: to_all(xs[-1][:, None], xs)
    ),
    "alltoall": Row(lambda x: rw.alltoall(x), lambda xs: xs.swapaxes(0, 1)),
    "prefix": Row(lambda x: rw.prefix(x), lambda xs: prefixes(jnp.sum, xs)),
    "prefix max": Row(lambda x: rw.prefix(x, "max"), lambda xs: prefixes(jnp.max, xs), False),
    "prefix prod exclusive": Row(
        lambda x: rw.prefix(x, "prod", exclusive=True),
        lambda xs: jnp.roll(prefixes(jnp.prod, xs), 1, 0).at[0].set(1),
        False,
    ),
    "barrier": Row(lambda x: (rw.barrier(), x)[1], lambda xs: xs),
    "allgatherv": Row(
        lambda x: rw.allgatherv(x[: counts()[rw.rank()]], counts()),
        lambda xs: to_all(joined(xs), xs),
    ),
    "gatherv": Row(
        lambda x: padded(rw.gatherv(x[: counts()[rw.rank()]], counts(), last())),
        lambda xs: on_last(joined(xs), xs),
    ),
    "scatterv": Row(lambda x: padded(rw.scatterv(x, counts(), last())), lambda xs: cut(xs[-1])),
    "alltoallv": Row(triangle, triangle_meaning),
    "shift": Row(lambda x: rw.shift(x, periodic=False), along_chain),
    "halo_exchange": Row(halo, halo_meaning),
    "sendrecv": Row(lambda x: rw.sendrecv(x, dest=chain(1), source=chain(-1)), along_chain),
    "sendrecv with a wildcard": Row(
        lambda x: rw.sendrecv(
            x, dest=ring(1), source=rw.ANY_SOURCE, recvtag=rw.ANY_TAG, tag=rw.rank()
        ),
        lambda xs: jnp.roll(xs, 1, 0),
        False,
    ),
    "pipeline": Row(pipeline, lambda xs: along_chain(prefixes(jnp.sum, xs))),
    "send and recv of a pytree": Row(send_then_recv, lambda xs: jnp.roll(xs, 1, 0)),
    "isend and irecv": Row(requests, lambda xs: 2 * xs + jnp.roll(xs, 1, 0)),
    "iallreduce": Row(lambda x: rw.wait(rw.iallreduce(x)), lambda xs: to_all(xs.sum(0), xs)),
    "iallreduce max": Row(
        lambda x: rw.wait(rw.iallreduce(x, "max")), lambda xs: to_all(xs.max(0), xs), False
    ),
}
