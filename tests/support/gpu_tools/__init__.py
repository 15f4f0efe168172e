"""What the GPU tests use in place of a GPU."""
