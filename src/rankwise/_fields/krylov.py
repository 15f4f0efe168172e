"""Krylov methods on distributed vectors. Every branch depends on sums that all ranks share.

A method is one cycle. It starts from a residual, and returns a correction when its own estimate of
the residual meets the goal, or it breaks down. `iterate` then computes the true residual, from
which that estimate drifts, and starts another cycle for as long as that helps.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rankwise._comm import Group
from rankwise._fields import vectors
from rankwise._fields.vectors import Vector, axpy, scale
from rankwise._ops.collectives import allreduce

Operator: TypeAlias = Callable[[Vector], Vector]


class Info(NamedTuple):
    """How a solve ended. Each field is a scalar array, and is equal on all ranks.

    Args:
        converged: Whether `residual` is at most `max(tol * norm(b), atol)`.
        iterations: The number of iterations, in the unit of `maxiter`.
        residual: `norm(b - A(x))`, computed from the result.

    Example, on two ranks:
        >>> _, info = rw.linalg.cg(lambda x: (rw.rank() + 1) * x, jnp.ones(3), maxiter=1)
        >>> print(info.converged, info.iterations, f"{info.residual:.2f}")
        False 1 0.82
    """

    converged: jax.Array
    iterations: jax.Array
    residual: jax.Array


class System(NamedTuple):
    A: Operator
    M: Operator | None
    group: Group

    def precondition(self, x: Vector) -> Vector:
        return x if self.M is None else self.M(x)

    def dots(self, *pairs: tuple[Vector, Vector]) -> list[jax.Array]:
        """Inner products, in one message."""
        local = jnp.stack([vectors.dot(a, b) for a, b in pairs])
        return list(allreduce(_in_field(local, pairs[0][0]), comm=self.group))

    def norm(self, x: Vector) -> jax.Array:
        return jnp.sqrt(self.dots((x, x))[0].real)


def _in_field(value: jax.Array, x: Vector) -> jax.Array:
    """A vector with any real leaf lies in a real space, whose scalars are real."""
    return value if all(map(jnp.iscomplexobj, x)) else value.real


def _ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    """Zero where a method breaks down, so that the step changes nothing."""
    return jnp.where(b == 0, 0, a / b)


# (system, residual, its norm, goal, iterations left) -> (correction, iterations)
Cycle: TypeAlias = Callable[
    [System, Vector, jax.Array, jax.Array, jax.Array], tuple[Vector, jax.Array]
]


class Method(NamedTuple):
    name: str
    cycle: Cycle
    progress: float  # Another cycle follows if this one has cut the residual below this share.


class _Progress(NamedTuple):
    x: Vector
    r: Vector
    norm: jax.Array
    last_norm: jax.Array
    steps: jax.Array


def iterate(
    method: Method,
    system: System,
    b: Vector,
    x0: Vector | None,
    tol: jax.Array,
    atol: jax.Array,
    maxiter: jax.Array,
) -> tuple[Vector, Info, jax.Array]:
    """Also returns the residual as a share of `b`'s norm."""
    # The squares of a tiny cotangent would underflow. Scaling by a power of two rounds nothing.
    peak = allreduce(vectors.largest(b), "max", comm=system.group)
    limit = jnp.finfo(peak.dtype).maxexp - 3
    exponent = jnp.clip(jnp.frexp(peak)[1], -limit, limit)
    unit = jnp.ldexp(jnp.ones_like(peak), exponent)

    def residual(x: Vector) -> tuple[Vector, jax.Array]:
        r = scale(1 / unit, list(map(jnp.subtract, b, system.A(x))))
        return r, system.norm(r)

    r = scale(1 / unit, b)
    size = norm = system.norm(r)
    goal = jnp.maximum(tol * size, atol / unit).astype(size.dtype)
    if x0 is None:
        x = list(map(jnp.zeros_like, b))
    else:
        x = [jnp.where(size == 0, 0, leaf) for leaf in x0]  # No relative goal is met otherwise.
        r, norm = residual(x)

    def goes_on(at: _Progress) -> jax.Array:
        return (at.norm > goal) & (at.steps < maxiter) & (at.norm < method.progress * at.last_norm)

    def cycle(at: _Progress) -> _Progress:
        correction, steps = method.cycle(system, at.r, at.norm, goal, maxiter - at.steps)
        x = axpy(unit, correction, at.x)
        return _Progress(x, *residual(x), at.norm, at.steps + steps)

    end = lax.while_loop(
        goes_on, cycle, _Progress(x, r, norm, jnp.full_like(norm, np.inf), jnp.int32(0))
    )
    finite = jnp.isfinite(end.norm)
    x = [jnp.where(finite, leaf, np.nan) for leaf in end.x]
    info = Info(finite & (end.norm <= goal), end.steps, end.norm * unit)
    return x, info, _ratio(end.norm, size)


class _CG(NamedTuple):
    x: Vector
    r: Vector
    p: Vector
    rz: jax.Array
    rr: jax.Array
    steps: jax.Array


def cg(
    system: System, r: Vector, norm: jax.Array, goal: jax.Array, budget: jax.Array
) -> tuple[Vector, jax.Array]:
    """Two messages an iteration. The variants with one lose accuracy, and update more vectors."""

    def preconditioned(r: Vector) -> tuple[Vector, jax.Array, jax.Array]:
        z = system.precondition(r)
        sums = system.dots((r, r)) if system.M is None else system.dots((r, z), (r, r))
        return z, sums[0].real, sums[-1].real

    def step(at: _CG) -> _CG:
        q = system.A(at.p)
        alpha = _ratio(at.rz, system.dots((at.p, q))[0].real)
        r = axpy(-alpha, q, at.r)
        z, rz, rr = preconditioned(r)
        p = axpy(rz / at.rz, at.p, z)
        return _CG(axpy(alpha, at.p, at.x), r, p, jnp.where(alpha == 0, 0, rz), rr, at.steps + 1)

    def goes_on(at: _CG) -> jax.Array:
        return (jnp.sqrt(at.rr) > goal) & (at.steps < budget) & (at.rz != 0)

    start = _CG(list(map(jnp.zeros_like, r)), r, *preconditioned(r), jnp.int32(0))
    end = lax.while_loop(goes_on, step, start)
    return end.x, end.steps


class _BiCGStab(NamedTuple):
    x: Vector
    r: Vector
    p: Vector
    rho: jax.Array
    norm: jax.Array
    steps: jax.Array


def bicgstab(
    system: System, shadow: Vector, norm: jax.Array, goal: jax.Array, budget: jax.Array
) -> tuple[Vector, jax.Array]:
    """Three messages an iteration, with the preconditioner on the right."""

    def step(at: _BiCGStab) -> _BiCGStab:
        y = system.precondition(at.p)
        v = system.A(y)
        alpha = _ratio(at.rho, system.dots((shadow, v))[0])
        s = axpy(-alpha, v, at.r)
        z = system.precondition(s)
        t = system.A(z)
        omega = _ratio(*system.dots((t, s), (t, t)))
        r = axpy(-omega, t, s)
        rho, rr = system.dots((shadow, r), (r, r))
        beta = _ratio(rho, at.rho) * _ratio(alpha, omega)
        p = axpy(beta, axpy(-omega, v, at.p), r)
        x = axpy(omega, z, axpy(alpha, y, at.x))
        return _BiCGStab(x, r, p, jnp.where(beta == 0, 0, rho), jnp.sqrt(rr.real), at.steps + 1)

    def goes_on(at: _BiCGStab) -> jax.Array:
        return (at.norm > goal) & (at.steps < budget) & (at.rho != 0)

    rho = _in_field((norm**2).astype(vectors.sum_dtype(shadow)), shadow)
    zeros = list(map(jnp.zeros_like, shadow))
    end = lax.while_loop(goes_on, step, _BiCGStab(zeros, shadow, shadow, rho, norm, jnp.int32(0)))
    return end.x, end.steps


class _Arnoldi(NamedTuple):
    """`rotations @ H = triangle`, where `A(M(basis[:k])) = H.T @ basis[:k + 1]`."""

    basis: Vector  # Each leaf has a row for each vector, and zeros in the rows to come.
    triangle: jax.Array
    rotations: jax.Array
    norm: jax.Array
    k: jax.Array


def gmres(
    restart: int, system: System, r: Vector, norm: jax.Array, goal: jax.Array, budget: jax.Array
) -> tuple[Vector, jax.Array]:
    """Two messages for each vector of the basis, with the preconditioner on the right.

    Classical Gram-Schmidt, done twice, is as stable as the modified form, which takes a message for
    every earlier vector.
    """
    dtype = _in_field(jnp.zeros((), vectors.sum_dtype(r)), r).dtype
    eps = jnp.finfo(dtype).eps

    def combine(weights: jax.Array, basis: Vector) -> Vector:
        return [
            jnp.tensordot(weights.astype(rows.dtype), rows, 1, precision="highest")
            for rows in basis
        ]

    def project(basis: Vector, w: Vector) -> tuple[Vector, jax.Array, jax.Array]:
        """`w` without its parts along the basis, those parts, and the square of its former norm."""
        local = sum(
            jnp.tensordot(rows, leaf.conj(), leaf.ndim, precision="highest").conj()
            for rows, leaf in zip(basis, w, strict=True)
        )
        sums = allreduce(_in_field(jnp.append(local, vectors.dot(w, w)), w), comm=system.group)
        return list(map(jnp.subtract, w, combine(sums[:-1], basis))), sums[:-1], sums[-1].real

    def step(at: _Arnoldi) -> _Arnoldi:
        k = at.k
        w = system.A(system.precondition([rows[k] for rows in at.basis]))
        w, first, whole = project(at.basis, w)
        w, second, left = project(at.basis, w)
        # The second pass takes off only rounding errors, so this subtraction cancels no digits.
        length = jnp.sqrt(jnp.maximum(left - jnp.sum(abs(second) ** 2), 0))
        noise = eps * jnp.sqrt(whole)
        length = jnp.where(length <= noise, 0, length)
        w = scale(_ratio(jnp.ones_like(length), length), w)
        basis = [rows.at[k + 1].set(leaf) for rows, leaf in zip(at.basis, w, strict=True)]

        column = jnp.matmul(at.rotations, first + second, precision="highest")
        diagonal = jnp.hypot(abs(column[k]), length)
        cos, sin = _ratio(column[k], diagonal), _ratio(length, diagonal)
        upper, lower = at.rotations[k], at.rotations[k + 1]
        rotations = at.rotations.at[k].set(cos.conj() * upper + sin * lower)
        rotations = rotations.at[k + 1].set(cos * lower - sin * upper)
        # Where A is singular, the last vector may add nothing. It then gets no weight.
        useless = diagonal <= noise
        column = column.at[k].set(jnp.where(useless, 1, diagonal))
        rotations = rotations.at[k].multiply(jnp.where(useless, 0, 1).astype(dtype))
        triangle = at.triangle.at[:, k].set(column[:-1])
        return _Arnoldi(basis, triangle, rotations, norm * abs(rotations[k + 1, 0]), k + 1)

    basis = [
        jnp.zeros((restart + 1, *leaf.shape), leaf.dtype).at[0].set(leaf)
        for leaf in scale(1 / norm, r)
    ]
    identities = jnp.eye(restart, dtype=dtype), jnp.eye(restart + 1, dtype=dtype)
    end = lax.while_loop(
        lambda at: (at.norm > goal) & (at.k < restart),
        step,
        _Arnoldi(basis, *identities, norm, jnp.int32(0)),
    )
    target = jnp.where(jnp.arange(restart) < end.k, norm * end.rotations[:-1, 0], 0)
    weights = lax.linalg.triangular_solve(end.triangle, target, left_side=True)
    return system.precondition(combine(jnp.append(weights, 0), end.basis)), jnp.int32(1)
