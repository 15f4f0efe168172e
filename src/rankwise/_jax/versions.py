"""The JAX releases that rankwise is tested with. `pyproject.toml` states them."""

import re
import warnings
from importlib import metadata

import jax

_REQUIREMENT = next(
    item for item in metadata.requires("rankwise") or () if re.match(r"jax\s*[<>]", item)
)
_BOUNDS = dict(re.findall(r"([<>]=)\s*([\d.]+)", _REQUIREMENT))
OLDEST, NEWEST = _BOUNDS[">="], _BOUNDS["<="]
REMEDY = f'install a tested JAX with `pip install "jax>={OLDEST},<={NEWEST}"`'


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def untested() -> str:
    """What to say if this JAX is newer than the tested ones."""
    if _numbers(jax.__version__) <= _numbers(NEWEST):
        return ""
    return (
        f"JAX {jax.__version__} is newer than {NEWEST}, the newest that has been tested. Run "
        f"`rankwise info --check`, upgrade rankwise, or {REMEDY}."
    )


def check() -> None:
    """Refuses a JAX that is too old, and warns of one that is newer than the tested ones."""
    if _numbers(jax.__version__) < _numbers(OLDEST):
        raise ImportError(
            f"rankwise: JAX {jax.__version__} cannot be used, since it is older than {OLDEST}. "
            f"To go on, {REMEDY}."
        )
    if complaint := untested():
        warnings.warn(f"rankwise: {complaint}", stacklevel=2)
