"""The ops of `kernels_torch` in Triton, for bf16 activations.

Grids cover a table's capacity and surplus programs return at once, so one captured graph serves any forest. Sums run
in an order that depends only on a row's own segment.
"""
