"""Calls back into Python on platforms without a handler, such as TPUs.

`io_callback` has a token of its own, and the public emitter needs a sharding that only a private
function makes.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

from jax.interpreters import mlir
from jax.interpreters.mlir import LoweringRuleContext, ir

from rankwise._jax.effects import ORDER
from rankwise._jax.patch import Patch, Refusal, private

_sharding_for: Any = None


def host_call(
    ctx: LoweringRuleContext, function: Callable[..., Any], operands: Sequence[ir.Value]
) -> Any:
    """Lowers a call of `function`, which takes and returns NumPy arrays."""
    if PATCH.cause:
        PATCH.refuse()
    results, token, _ = mlir.emit_python_callback(
        ctx,
        function,
        ctx.tokens_in.get(ORDER),
        list(operands),
        cast(Any, ctx.avals_in),
        ctx.avals_out,
        has_side_effect=True,
        sharding=_sharding_for(ctx.module_context.axis_context, None, ctx.avals_out),
    )
    ctx.set_tokens_out(mlir.TokenSet({ORDER: token}))
    return results


def _install() -> None:
    global _sharding_for
    _sharding_for = private("callback._callback_op_sharding")


PATCH = Patch(
    "calls work on platforms other than CPU and CUDA",
    _install,
    needed=lambda: _sharding_for is None,
    refusal=Refusal("a call on a platform other than CPU or CUDA", lambda _: None),
)
