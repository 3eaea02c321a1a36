"""Copies keys and values between a prefill and the pages of the prefix cache."""

import triton
import triton.language as tl
from torch import Tensor

from oneread.ops.types import KVCache

from .overlap import wait_for_previous_kernel
from .tables import PAGE, load_page_copy
from .tiles import Launch

# In a prefill with few copies, a program for every entry of the table would cost more than the copies do.
PROGRAMS_PER_HEAD = 32
PROGRAM_ROWS = tl.constexpr(16)


def move_pages(kv: KVCache, pages: KVCache, page_copies: Tensor, *, launch: Launch) -> None:
    heads, _, dim = kv.keys.shape
    _move_pages[(PAGE.value // PROGRAM_ROWS.value, heads, PROGRAMS_PER_HEAD)](
        *kv,
        *pages,
        page_copies,
        len(page_copies),
        kv.keys.stride(0),
        pages.keys.stride(0),
        DIM=dim,
        **launch.options,
    )


@triton.jit(do_not_specialize=["capacity"])
def _move_pages(
    keys, values, key_pages, value_pages, page_copies, capacity, head_stride, pages_stride,
    DIM: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (PAGE / PROGRAM_ROWS, KV heads, PROGRAMS_PER_HEAD). A program copies some rows of one head's pages.

    It strides over the table until that is empty.

    keys, values: [KV heads, rows, DIM], with heads head_stride apart
    key_pages, value_pages: [KV heads, pages, PAGE, DIM], with heads pages_stride apart
    page_copies: a table of `PageCopy`, with `capacity` entries
    """
    head = tl.program_id(1).to(tl.int64)
    rows = tl.program_id(0) * PROGRAM_ROWS + tl.arange(0, PROGRAM_ROWS)[:, None]
    tile = rows * DIM + tl.arange(0, DIM)[None, :]
    index = tl.program_id(2)
    while index < capacity:
        page, start, size, saving = load_page_copy(page_copies, index)
        in_prefill = head * head_stride + start.to(tl.int64) * DIM
        in_page = head * pages_stride + page.to(tl.int64) * PAGE * DIM
        wait_for_previous_kernel(OVERLAP)
        if saving != 0:
            _copy(keys + in_prefill, values + in_prefill, key_pages + in_page, value_pages + in_page, tile, rows < size)
        else:
            _copy(key_pages + in_page, value_pages + in_page, keys + in_prefill, values + in_prefill, tile, rows < size)
        index = tl.where(size == 0, capacity, index + tl.num_programs(2))


@triton.jit
def _copy(keys, values, key_target, value_target, tile, live):
    key = tl.load(keys + tile, live)
    value = tl.load(values + tile, live)
    tl.store(key_target + tile, key, live)
    tl.store(value_target + tile, value, live)
