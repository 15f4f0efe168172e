"""Refuses a call inside a high-level primitive that does not declare the effects of its body.

JAX would drop or reorder it. The new `scan` of `jax_scan3` is such a primitive. Nothing public
shows when one is made.
"""

from typing import Any

import jax

from rankwise._jax import guards, jaxprs
from rankwise._jax.effects import ORDER
from rankwise._jax.patch import Patch, Refusal, private

_FLAGS = ("jax_scan3", "jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3")
_installed = False


def flags_on() -> list[str]:
    """Those that replace a transformation by a high-level primitive."""
    return [flag for flag in _FLAGS if getattr(jax.config, flag, False)]


def _install() -> None:
    global _installed
    primitive = private("hijax.call_hi_primitive_p")
    plain = primitive.bind

    def bind(*args: Any, **params: Any) -> Any:
        high: Any = params.get("_prim")
        holds_call = any(ORDER in jaxpr.effects for jaxpr in jaxprs.inside(params))
        if holds_call and ORDER not in high.effects:
            remedy = f"Turn off {' and '.join(flags_on())}, or move" if flags_on() else "Move"
            raise NotImplementedError(
                f"rankwise: a call is inside JAX's {type(high).__name__}, which in JAX "
                f"{jax.__version__} does not keep side effects in order. {remedy} the call out."
            )
        return plain(*args, **params)

    primitive.bind, _installed = bind, True


PATCH = Patch(
    "a high-level primitive that would drop a call is refused",
    _install,
    needed=lambda: not _installed,
    refusal=Refusal(
        f"a call under one of {', '.join(_FLAGS)}",
        lambda patch: guards.refuse_calls(patch, when=lambda: bool(flags_on())),
        "turn the flag off",
    ),
)
