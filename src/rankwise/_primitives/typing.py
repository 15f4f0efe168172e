"""What the rules of a primitive take and return."""

from collections.abc import Sequence
from typing import TypeAlias

import jax
from jax.interpreters import ad

Shape: TypeAlias = tuple[int, ...]
Arrays: TypeAlias = Sequence[jax.Array]
Axes: TypeAlias = Sequence[int | None]  # The batch axis of each operand or result.
Tangents: TypeAlias = Sequence[jax.Array | ad.Zero]  # Or cotangents.
LinearOperands: TypeAlias = Sequence[jax.Array | ad.UndefinedPrimal]  # In a transpose rule.
Cotangents: TypeAlias = list[jax.Array | ad.Zero | None]  # `None` for an operand that is known.
