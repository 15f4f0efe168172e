"""The bindings of the C++ core, and what it is told at start-up: MPI, GPUs and source lines."""
