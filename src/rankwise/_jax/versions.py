"""The JAX releases that rankwise works with."""

import re
import warnings

import jax

OLDEST, NEWEST = (0, 10, 2), (0, 12)
_RANGE = "JAX 0.10.2 to 0.12"
_REMEDY = 'Install one with `pip install "jax>=0.10.2,<0.13"`, or upgrade rankwise.'


def _check() -> None:
    """Loads the modules that use JAX's internals, and says so if this JAX does not suit them."""
    version = tuple(map(int, re.findall(r"\d+", jax.__version__)[:3]))
    refusal = f"rankwise: JAX {jax.__version__} cannot be used; it takes {_RANGE}. {_REMEDY}"
    if version < OLDEST:
        raise ImportError(refusal)
    try:
        from rankwise._jax import jaxprs, scan, tracing  # noqa: F401
    except (ImportError, AttributeError, KeyError) as error:
        raise ImportError(f"{refusal} This JAX lacks what rankwise needs: {error!r}") from error
    if version[:2] > NEWEST:
        warnings.warn(
            f"rankwise: JAX {jax.__version__} is newer than the tested range, {_RANGE}. If a "
            f"result is in doubt, compare with a tested release. {_REMEDY}",
            stacklevel=2,
        )


_check()
