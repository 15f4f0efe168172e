"""The types in the public signatures."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import jax
import numpy as np

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    # An array, or a pytree whose structure the result keeps. In `x: Tree | HostArray -> Tree`, a
    # Python scalar or a NumPy array leaves it unsolved, so the result has the default type.
    Tree = TypeVar("Tree", default=jax.Array)
else:
    from typing import TypeVar

    Tree = TypeVar("Tree")

HostArray: TypeAlias = np.ndarray | np.generic | complex
Template: TypeAlias = HostArray | jax.ShapeDtypeStruct
Counts: TypeAlias = Sequence[int | np.integer] | np.ndarray | jax.Array
Tag: TypeAlias = int | np.integer | jax.Array
Peer: TypeAlias = Tag | None
