"""Running compiled programs in program order: tokens, threads, errors and `rw.jit`."""
