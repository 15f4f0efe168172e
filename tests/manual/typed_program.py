"""Ordinary user code with the types that it should get. `mypy` checks it; nothing runs it."""

from typing import NamedTuple, assert_type

import jax
import jax.numpy as jnp
import numpy as np
from mpi4py import MPI

import rankwise as rw


class Layer(NamedTuple):
    weights: jax.Array


def collectives(x: jax.Array, layer: Layer, metrics: dict[str, jax.Array]) -> None:
    assert_type(rw.allreduce(x, MPI.MAX, comm=MPI.COMM_WORLD), jax.Array)
    assert_type(rw.allreduce(1.0), jax.Array)
    assert_type(rw.allgather(rw.rank()), jax.Array)
    assert_type(rw.bcast(np.ones(3)), jax.Array)
    assert_type(rw.bcast(layer, comm=rw.world().split(0)), Layer)
    assert_type(rw.stats.mean(metrics, (0, 1)), dict[str, jax.Array])
    assert_type(rw.allgatherv(x, [1, 2]), jax.Array)
    assert_type(rw.alltoallv(layer, jnp.array([1, 2]), capacity=4), tuple[Layer, jax.Array])
    assert_type(rw.random.split(rw.random.key(0)), jax.Array)
    rw.bcast(x, root="0")  # type: ignore[arg-type]


def messages(x: jax.Array, layer: Layer, peer: int | None) -> None:
    assert_type(rw.sendrecv(layer, dest=peer, source=x), Layer)
    assert_type(rw.sendrecv(layer, dest=0, source=0, like=0.0), jax.Array)
    assert_type(rw.recv(jax.ShapeDtypeStruct((2,), jnp.float32), rw.ANY_SOURCE), jax.Array)
    assert_type(rw.recv(layer, 0, status=True), tuple[Layer, rw.Status])
    rw.wait([rw.isend(x, np.int64(1)), rw.irecv(x, peer)])
    rw.send(x, 0.5)  # type: ignore[arg-type]


@rw.jit(static_argnames="steps")
def step(layer: Layer, steps: int) -> jax.Array:
    def loss(layer: Layer, scale: float) -> jax.Array:
        return scale * layer.weights.sum()

    rw.grad(loss)(layer)  # type: ignore[call-arg]
    return rw.grad(loss)(layer, 1 / steps).weights


step.lower(Layer(jnp.ones(3)), 2).compile()
step.clear_cache()
