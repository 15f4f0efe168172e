"""Keeps the derivative of a `checkpoint` or `cond` that communicates, if no result of it is used.

Their rules of partial evaluation forget kept effects, so a rank that only sends would drop its
part of a backward pass. The equation that they record cannot be reached through a public name.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive, primitives
from jax.interpreters import partial_eval as pe

from rankwise._jax import guards, probe
from rankwise._jax.effects import ORDER
from rankwise._jax.patch import Patch, Refusal, private, with_partial_eval


def _needed() -> bool:
    def sends(x: jax.Array) -> jax.Array:
        jax.checkpoint(lambda x: probe.send(x))(x)
        lax.cond(x > 0, lambda x: probe.send(x), lambda _: [], x)
        return x

    return probe.count_calls(probe.trace(jax.grad(sends))) < 4


def _primitives() -> list[Primitive]:
    """`remat_p` will go once `jax_remat3` is the rule."""
    return [
        getattr(primitives, name) for name in ("remat_p", "cond_p") if hasattr(primitives, name)
    ]


def _keep(
    new_recipe: Callable[..., Any], handle: type, trace: Any, operands: Any, *rest: Any
) -> Any:
    recipe = new_recipe(trace, operands, *rest)
    if ORDER in recipe.effects:
        trace.effect_handles.append(handle(list(operands), recipe))
    return recipe


def _install() -> None:
    keep = functools.partial(
        _keep,
        private("interpreters.partial_eval.new_eqn_recipe"),
        private("interpreters.partial_eval.EffectHandle"),
    )
    for primitive in _primitives():
        rule = pe.custom_partial_eval_rules[primitive]
        pe.custom_partial_eval_rules[primitive] = with_partial_eval(rule, new_eqn_recipe=keep)


def _guard(patch: Patch) -> None:
    for primitive in _primitives():
        guards.refuse_derivatives(patch, primitive)


PATCH = Patch(
    "the derivative of a checkpoint or cond keeps a lone send",
    _install,
    _needed,
    Refusal(
        "the derivative of a checkpoint or cond that communicates",
        _guard,
        "move the call out of it",
    ),
)
