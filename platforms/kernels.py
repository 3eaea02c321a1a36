"""Which function serves each op. `kernels_torch` defines what the ops compute."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..errors import StartupError
from ..kernels_torch import attention, conv, delta_rule, int8, linear, norm, pages, readout, rope, sample
from ..kernels_torch.attention import Attention
from ..kernels_torch.delta_rule import Gates
from ..kernels_torch.int8 import GatedQuantise, Int8Rows, Quantise
from ..kernels_torch.linear import Gemm
from ..kernels_torch.rope import HeadNorm, KeyValues, Rotary
from ..kernels_torch.sample import Sampling
from ..kernels_torch.slots import Slots
from ..kernels_torch.tables import Rows, Slab, Step, Tokens
from ..kernels_triton.tiles import Tiles
from .gemms import Candidate, Gemms
from .tuning_table import TuningTable


@dataclass(frozen=True)
class Kernels:
    linear: Gemm
    add_sums: Callable[[Tensor, Tensor, Tensor, Tensor, Rows[Tensor]], Tensor]
    layer_norm: Callable[[Tensor, Tensor, Tensor, float, torch.dtype, Rows[Tensor]], Tensor]
    rms_norm: Callable[[Tensor, Tensor, float, torch.dtype, Rows[Tensor]], Tensor]
    gated_norm: Callable[[Tensor, Tensor, Tensor, float, Rows[Tensor]], Tensor]
    quantise: Quantise
    rms_norm_int8: Callable[[Tensor, Tensor, float, torch.dtype, bool, Rows[Tensor]], Int8Rows]
    gated_norm_int8: GatedQuantise
    rope: Callable[[Tensor, Tensor, Tensor, HeadNorm | None, Rotary, KeyValues, Tokens[Tensor]], Tensor]
    move_pages: Callable[[KeyValues, KeyValues, Tensor], None]
    attention: Attention
    conv: Callable[[Tensor, Slots, Tensor, int, Tokens[Tensor]], Tensor]
    delta_rule: Callable[[Tensor, Tensor, Tensor, Gates, Slots, Slab[Tensor]], Tensor]
    readout: Callable[[Tensor, Tensor, Tensor], Tensor]
    attention_step: Callable[[Tensor, KeyValues, Tensor | None, float, Step[Tensor]], Tensor]
    delta_step: Callable[[Tensor, Tensor, Tensor, Gates, Slots, Step[Tensor]], Tensor]
    sample: Callable[[Tensor, Tensor, Sampling, Rows[Tensor]], Tensor]

    def sources(self) -> dict[str, str]:
        """Each op's kernel set, such as {"conv": "triton"}, read off the function that will run."""
        return {op.name: _source(getattr(self, op.name)) for op in fields(self)}

    def tiled_for(self, heads: int, kv_heads: int, value_heads: int) -> "Kernels":
        """For a rank that has only some of so many heads. Triton orders a head's sum by the shape of its tile."""
        whole = {"rope": (heads, kv_heads), "gated_norm_int8": value_heads}
        ours = [op for op in whole if self.sources()[op] == "triton"]
        pinned: dict[str, Any] = {op: partial(getattr(self, op), tile_heads=whole[op]) for op in ours}
        return replace(self, **pinned)


def batch_invariant(sources: Mapping[str, str]) -> bool:
    """Of `Kernels.sources()`. Vendor kernels make no such promise."""
    return not any("vendor" in source for source in sources.values())


def torch_kernels() -> Kernels:
    return Kernels(
        linear=linear.linear,
        add_sums=linear.add_sums,
        layer_norm=norm.layer_norm,
        rms_norm=norm.rms_norm,
        gated_norm=norm.gated_norm,
        quantise=int8.quantise,
        rms_norm_int8=int8.rms_norm_int8,
        gated_norm_int8=int8.gated_norm_int8,
        rope=rope.rope,
        move_pages=pages.move_pages,
        attention=attention.attention,
        conv=conv.conv,
        delta_rule=delta_rule.delta_rule,
        readout=readout.readout,
        attention_step=attention.attention_step,
        delta_step=delta_rule.delta_step,
        sample=sample.sample,
    )


def triton_kernels(tiles: Tiles, more_gemms: Sequence[Candidate] = (), table: TuningTable | None = None) -> Kernels:
    try:  # imported here, so that the CPU path runs where Triton does not install
        from ..kernels_triton import (
            attention,
            attention_step,
            conv,
            delta_rule,
            delta_step,
            int8,
            linear,
            norm,
            pages,
            readout,
            rope,
            sample,
            sums,
        )
    except ImportError as error:
        raise StartupError(
            f"the Triton kernels cannot be imported ({error}). Install the triton package that goes with this build "
            "of torch, or pass --kernels torch for the slow reference kernels."
        ) from error
    gemms = []
    for precision, choices in (("bf16", tiles.gemm), ("int8", tiles.int8_gemm)):
        gemms.append(Candidate("triton", "by estimate", precision, partial(linear.linear, tiles=choices)))
        for tile in choices.candidates:
            alone = partial(linear.linear, tiles=replace(choices, candidates=(tile,)))
            gemms.append(Candidate("triton", f"{tile.rows}x{tile.columns}", precision, alone, most_rows=tile.most_rows))
    return Kernels(
        linear=Gemms([*gemms, *more_gemms], table or TuningTable(device="")),
        add_sums=partial(sums.add_sums, launch=tiles.rowwise),
        layer_norm=partial(norm.layer_norm, launch=tiles.rowwise),
        rms_norm=partial(norm.rms_norm, launch=tiles.rowwise),
        gated_norm=partial(norm.gated_norm, launch=tiles.rowwise),
        quantise=partial(int8.quantise, launch=tiles.quantise),
        rms_norm_int8=partial(int8.rms_norm_int8, launch=tiles.rms_norm_int8),
        gated_norm_int8=partial(int8.gated_norm_int8, launch=tiles.gated_norm_int8),
        rope=partial(rope.rope, launch=tiles.rowwise),
        move_pages=partial(pages.move_pages, launch=tiles.rowwise),
        attention=partial(attention.attention, tiles=tiles.attention),
        conv=partial(conv.conv, launch=tiles.rowwise),
        delta_rule=partial(delta_rule.delta_rule, solve=tiles.solve, scan=tiles.scan, twig=tiles.twig),
        readout=partial(readout.readout, launch=tiles.rowwise),
        attention_step=partial(attention_step.attention_step, tile=tiles.attention_step),
        delta_step=partial(delta_step.delta_step, launch=tiles.rowwise),
        sample=partial(sample.sample, launch=tiles.rowwise),
    )


def _source(kernel: Callable[..., object]) -> str:
    if source := getattr(kernel, "source", None):
        return str(source)
    if isinstance(kernel, partial):
        return _source(kernel.func)
    return kernel.__module__.split(".")[-2].removeprefix("kernels_")
