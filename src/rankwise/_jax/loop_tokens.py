"""Finding the `lax.create_token()` that a loop carries."""

import contextlib

import jax
from jax.extend.core import find_top_trace
from jax.interpreters import partial_eval as pe

_LOOP_BODIES = ("scan", "fori_loop", "while_body")


def carried_token() -> jax.Array | None:
    """The token among the arguments of the loop body that is being traced, if there is one."""
    with contextlib.suppress(AttributeError, TypeError):  # Another kind of trace, or another JAX.
        trace = find_top_trace(())
        if trace.frame.debug_info.traced_for in _LOOP_BODIES:
            for var in trace.frame.invars:
                if var.aval.str_short() == "Tok":
                    return pe.DynamicJaxprTracer(trace, var.aval, var)
    return None
