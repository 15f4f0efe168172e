"""The host callback that serves platforms without a handler, forced on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_tools import checks
from ranks_data import assert_same, everyones, own

import rankwise as rw

ENV = {
    "_RANKWISE_CALLBACK": "1",
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "2",
}
pytestmark = pytest.mark.ranks(2, env=ENV, timeout=300)
either_jit = pytest.mark.parametrize("jit", [jax.jit, rw.jit], ids=["jax.jit", "rw.jit"])


@pytest.mark.parametrize(
    "check", [checks.long_arrays, checks.random_counts, checks.odd_cases, checks.errors]
)
def test_eager_calls(check):
    check(0)


@pytest.mark.slow
def test_every_call():
    checks.every_call(0)


@either_jit
def test_each_call_has_a_callback_of_its_own(jit):
    def twice(x):
        for _ in range(2):
            x = rw.allreduce(x)
        return x

    text = jit(twice).lower(1.0).as_text()
    assert "@rankwise" not in text
    assert text.count("python_cpu_callback") == 2
    assert "index = 0" in text and "index = 1" in text


@either_jit
def test_a_gradient_through_a_loop_with_requests(jit):
    xs = everyones((5,))

    def loss(x, total):
        return jnp.sum(jax.lax.scan(lambda x, _: (jnp.sin(total(x)) * x, None), x, length=3)[0])

    expected = jax.grad(lambda xs: loss(xs, lambda xs: xs.sum(0)))(xs)
    gradient = jit(jax.grad(lambda x: loss(x, lambda x: rw.wait(rw.iallreduce(x)))))
    assert_same(gradient(own(xs)), own(expected), 1e-4)


def test_all_ways_of_calling_stay_in_order():
    peer, x = 1 - rw.rank(), np.int32(0)
    ways = [lambda f: f, jax.jit, rw.jit]
    sends = [way(lambda x: rw.send(x, peer)) for way in ways]
    receives = [way(lambda x: rw.recv(x, peer)) for way in ways]
    if rw.rank() == 0:
        for number in range(30):
            sends[number % 3](np.int32(number))
    else:
        assert [int(y) for y in [receives[number // 2 % 3](x) for number in range(30)]] == [
            *range(30)
        ]


@either_jit
def test_an_error_is_an_exception_and_the_job_goes_on(jit):
    swap = jit(lambda x, peer: rw.sendrecv(x, dest=peer, source=peer))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"test_callback.py:\d+.*dest=7 is not"):
        swap(1.0, 7).block_until_ready()
    assert swap(rw.rank() + 0.5, 1 - rw.rank()) == 1.5 - rw.rank()


def test_a_mismatch_names_both_calls():
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)disagree.*allreduce.*bcast"):
        (rw.bcast if rw.rank() else rw.allreduce)(1.0).block_until_ready()
    assert rw.allreduce(rw.rank() + 1) == 3


@either_jit
def test_a_program_on_two_devices_calls_once(jit):
    xs = everyones((4, 3))
    mesh = jax.sharding.Mesh(jax.devices(), "rows")
    x = jax.device_put(own(xs), jax.NamedSharding(mesh, jax.P("rows")))
    assert_same(jit(lambda x: rw.allreduce(2 * x))(x), 2 * xs.sum(0), 1e-6)
