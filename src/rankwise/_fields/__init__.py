"""Fields on a grid of ranks, and distributed vectors."""
