"""Functions that several kernels share."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def silu(x):
    """With an inverse root squared, which takes a third of a division's instructions."""
    root = tl.rsqrt(1.0 + tl.exp2(x * -LOG2_E))
    return x * root * root
