"""Ranks that all catch an error go on together, even with calls in flight."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rankwise as rw

pytestmark = pytest.mark.ranks(2)
either_jit = pytest.mark.parametrize("jit", [jax.jit, rw.jit], ids=["jax.jit", "rw.jit"])


@either_jit
def test_only_the_steps_that_overflow_fail(jit):
    exchange = jit(lambda x, counts: rw.alltoallv(x @ x, counts, capacity=2)[0])
    total = jit(lambda x, number: rw.allreduce(number + 0 * (x @ x)[0, 0]))
    x, sums = jnp.ones((60, 60)), {}
    for step in range(300):
        try:
            arrived = exchange(x, np.int32([1, 1 + (step % 5 == 0)]))
            in_flight = [total(x, step) for _ in range(3)]
            arrived.block_until_ready()
            sums[step] = in_flight
        except jax.errors.JaxRuntimeError as error:
            assert "capacity" in str(error)
    assert jax.device_get(sums) == {step: [2 * step] * 3 for step in range(300) if step % 5}


@either_jit
def test_calls_work_after_running_out_of_memory(jit):
    huge = jit(lambda x: rw.allreduce(x + jnp.arange(2**45, dtype=np.float32))[5])
    for number in range(3):
        with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
            huge(1.0).block_until_ready()
        assert rw.allreduce(number) == 2 * number
