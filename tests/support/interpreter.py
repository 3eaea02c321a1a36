"""Patches Triton 3.6's interpreter for bf16, for numpy 2.4's scalars, and for dot products that keep their bits.

Unpatched, it treats bf16 as raw 16-bit integers.
"""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

INSTRUCTION_DEPTH = 16  # A tensor core's instruction takes this much of K.


def widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle(handle.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)


def narrow(data):
    return interpreter.TensorHandle(data.astype(np.float32).astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)


def dot_in_order(a, b, total):
    """Adds to the total one instruction at a time, as a GPU does.

    On some CPUs, the order of a sum in numpy's BLAS depends on its place in the matrix. So the products are taken in
    float64, where the order changes far less than rounding to float32 does.
    """
    for begin in range(0, a.shape[-1], INSTRUCTION_DEPTH):
        part = slice(begin, begin + INSTRUCTION_DEPTH)
        total = (total + np.matmul(a[..., part], b[..., part, :], dtype=np.float64)).astype(np.float32)
    return total


def repair(monkeypatch):
    """Installs the patches. Casts and dot products are enough, because our kernels do nothing else in bf16."""
    builder = interpreter.InterpreterBuilder
    cast = builder.cast_impl
    dot = builder.create_dot
    patch_tensor = interpreter._patch_lang_tensor

    def cast_with_bf16(self, source, target):
        return narrow(widen(source).data) if target.scalar == tl.bfloat16 else cast(self, widen(source), target)

    def dot_with_bf16(self, a, b, total, *options):
        if total.dtype.scalar != tl.float32:
            return dot(self, a, b, total, *options)
        return interpreter.TensorHandle(dot_in_order(widen(a).data, widen(b).data, total.data), tl.float32)

    def patch_tensor_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    # Our only inline assembly waits for the previous kernel, which in the interpreter has always finished.
    monkeypatch.setattr(builder, "create_inline_asm", lambda *_: SimpleNamespace(get_result=lambda _: None))
    monkeypatch.setattr(builder, "cast_impl", cast_with_bf16)
    monkeypatch.setattr(builder, "create_dot", dot_with_bf16)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor_with_index)
