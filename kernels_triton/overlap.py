"""Programmatic dependent launch: on Hopper a kernel may start before the previous one ends, to hide its launch.

At least one program of each kernel must wait. A kernel then cannot end before the previous one, so a wait is in effect
for all the earlier kernels.
"""

import triton
import triton.language as tl


@triton.jit
def wait_for_previous_kernel(OVERLAP: tl.constexpr):
    """Wait for the previous kernel to end, and then let the next one launch.

    Before this call a program may read only tables and weights, unless its launcher knows what else is complete.
    """
    if OVERLAP:
        _execute("griddepcontrol.wait; griddepcontrol.launch_dependents; // $0")


@triton.jit
def let_next_kernel_launch(OVERLAP: tl.constexpr):
    """Once every program has called this or ended, the next kernel may start, even before the previous one ends."""
    if OVERLAP:
        _execute("griddepcontrol.launch_dependents; // $0")


@triton.jit
def end_after_previous_kernel(OVERLAP: tl.constexpr):
    """End a kernel whose programs may not have waited. Only the first does so, and the others give up their room."""
    if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
        wait_for_previous_kernel(OVERLAP)


@triton.jit
def _execute(CODE: tl.constexpr):
    tl.inline_asm_elementwise(CODE, "=r", [], dtype=tl.int32, is_pure=False, pack=1)
