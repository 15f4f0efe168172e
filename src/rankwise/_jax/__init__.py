"""What JAX makes necessary: differences between its versions, and all use of its private names."""

from rankwise._jax import versions

versions.check()
