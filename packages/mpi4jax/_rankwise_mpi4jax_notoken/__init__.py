"""While this can be imported, `import mpi4jax` has no tokens by default."""
