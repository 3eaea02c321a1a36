"""Tensor parallelism. Rank 0 is the engine's process, and the other ranks are its children, which mirror its calls."""
