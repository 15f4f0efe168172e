"""Keeps calls inside `scan`.

To differentiate a scan, JAX before 0.12.2 moves what does not depend on the iteration out of the
loop, effects included: a `recv` would run once. Nothing public turns that off. So while JAX does
it, each equation that communicates is wrapped in a primitive that always stays in the loop.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import partial_eval as pe

from rankwise._jax import guards, probe
from rankwise._jax.effects import ORDER
from rankwise._jax.patch import Patch, Refusal, private, with_partial_eval

_pinned_p = Primitive("pinned")
_pinned_p.multiple_results = True


@dataclasses.dataclass(eq=False)
class _Equation:
    """Hashable by identity."""

    eqn: JaxprEqn


@_pinned_p.def_effectful_abstract_eval
def _pinned_avals(*_: Any, original: _Equation) -> Any:
    return [var.aval for var in original.eqn.outvars], {ORDER}


def _stay_in_loop(trace: Any, *tracers: Any, original: _Equation) -> Any:
    unknown = trace.new_instantiated_const(np.zeros((), np.int32))
    return trace.default_process_primitive(_pinned_p, [unknown, *tracers], {"original": original})


pe.custom_partial_eval_rules[_pinned_p] = _stay_in_loop


def _pin(eqn: JaxprEqn) -> JaxprEqn:
    if ORDER not in eqn.effects:
        return eqn
    return eqn.replace(primitive=_pinned_p, params={"original": _Equation(eqn)}, effects={ORDER})


def _unpin(input_effect: Any, eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive is not _pinned_p:
        return eqn
    original, operands = eqn.params["original"].eqn, eqn.invars[1:]
    renamed = {id(old): new for old, new in zip(original.invars, operands, strict=True)}
    restored = {
        effect.replace(renamed[id(effect.input)]) if isinstance(effect, input_effect) else effect
        for effect in original.effects
    }
    return original.replace(invars=operands, outvars=eqn.outvars, effects=restored)


def _map_equations(
    effects_of: Callable[..., Any], change: Callable[[JaxprEqn], JaxprEqn], closed: Any
) -> Any:
    is_wrapped = not isinstance(closed, Jaxpr)  # From JAX 0.11 on, a jaxpr holds its constants.
    jaxpr = closed.jaxpr if is_wrapped else closed
    eqns = [change(eqn) for eqn in jaxpr.eqns]
    found = effects_of(jaxpr.constvars, jaxpr.invars, jaxpr.outvars, eqns)
    jaxpr = jaxpr.replace(eqns=eqns, effects=found)
    return closed.replace(jaxpr=jaxpr) if is_wrapped else jaxpr


def _install() -> None:
    loops = private("lax.control_flow.loops")
    plain_hoist = private("lax.control_flow.loops._scan_known_hoisting")
    plain_split = private("interpreters.partial_eval.partial_eval_jaxpr_nounits")
    effects_of = private("interpreters.partial_eval.make_jaxpr_effects")
    restore = functools.partial(_unpin, private("effects.JaxprInputEffect"))
    pin = functools.partial(_map_equations, effects_of, _pin)
    unpin = functools.partial(_map_equations, effects_of, restore)

    def hoist(body: Any, *args: Any) -> Any:
        if ORDER not in body.effects:
            return plain_hoist(body, *args)
        loop, *rest = plain_hoist(pin(body), *args)
        return unpin(loop), *rest

    def split(body: Any, *args: Any) -> Any:
        hoisted, loop, *rest = plain_split(pin(body), *args)
        return hoisted, unpin(loop), *rest

    # Under `checkpoint`, the hoisting is part of a larger rule.
    plain_rule = pe.partial_eval_jaxpr_custom_rules[lax.scan_p]
    pinning_rule = with_partial_eval(plain_rule, partial_eval_jaxpr_nounits=split)

    def under_checkpoint(*args: Any) -> Any:
        return (pinning_rule if ORDER in args[-1].effects else plain_rule)(*args)

    loops._scan_known_hoisting = hoist
    pe.partial_eval_jaxpr_custom_rules[lax.scan_p] = under_checkpoint


def _needed() -> bool:
    def loop(x: jax.Array) -> jax.Array:
        return lax.scan(lambda c, _: (lax.add(c, probe.recv()), None), x, length=2)[0]

    jaxpr = probe.trace(lambda x: jax.vjp(lambda x: jax.checkpoint(loop)(loop(x)), x)[0])
    return probe.count_calls(jaxpr, outside="scan") > 0


PATCH = Patch(
    "a differentiated scan keeps its calls in the loop",
    _install,
    _needed,
    Refusal(
        "the derivative of a scan that communicates",
        functools.partial(guards.refuse_derivatives, primitive=lax.scan_p),
        "write a Python loop in its place",
    ),
)
