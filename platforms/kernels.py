"""Which function serves each op. `kernels_torch` defines what the ops compute."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial

import torch
from torch import Tensor

from ..errors import StartupError
from ..kernels_torch import attention, conv, delta_rule, linear, norm, readout, rope
from ..kernels_torch.delta_rule import Gates
from ..kernels_torch.rope import HeadNorm, KeyValues, Rotary
from ..kernels_torch.tables import Rows, Slab
from ..kernels_triton.tiles import Tiles


@dataclass(frozen=True)
class Kernels:
    linear: Callable[[Tensor, Tensor, Tensor | None, Rows[Tensor]], Tensor]
    linear_add: Callable[[Tensor, Tensor, Tensor | None, Tensor, Rows[Tensor]], None]
    linear_swiglu: Callable[[Tensor, Tensor, Rows[Tensor]], Tensor]
    linear_gelu: Callable[[Tensor, Tensor, Tensor | None, bool, Rows[Tensor]], Tensor]
    layer_norm: Callable[[Tensor, Tensor, Tensor, float, torch.dtype, Rows[Tensor]], Tensor]
    rms_norm: Callable[[Tensor, Tensor, float, torch.dtype, Rows[Tensor]], Tensor]
    gated_norm: Callable[[Tensor, Tensor, Tensor, float, Rows[Tensor]], Tensor]
    rope: Callable[[Tensor, Tensor, Tensor, HeadNorm | None, Rotary, KeyValues, Slab[Tensor]], Tensor]
    attention: Callable[[Tensor, KeyValues, Tensor | None, float, Tensor, Rows[Tensor]], Tensor]
    conv: Callable[[Tensor, Tensor, Tensor, int, Slab[Tensor]], Tensor]
    delta_rule: Callable[[Tensor, Tensor, Tensor, Gates, Tensor, Slab[Tensor]], Tensor]
    readout: Callable[[Tensor, Tensor, Tensor], Tensor]

    def sources(self) -> dict[str, str]:
        """Each op's kernel set, such as {"linear": "triton"}, read off the function that will run."""
        bound = {op.name: getattr(self, op.name) for op in fields(self)}
        modules = {name: getattr(kernel, "func", kernel).__module__ for name, kernel in bound.items()}
        return {name: module.split(".")[-2].removeprefix("kernels_") for name, module in modules.items()}


def torch_kernels() -> Kernels:
    return Kernels(
        linear=linear.linear,
        linear_add=linear.linear_add,
        linear_swiglu=linear.linear_swiglu,
        linear_gelu=linear.linear_gelu,
        layer_norm=norm.layer_norm,
        rms_norm=norm.rms_norm,
        gated_norm=norm.gated_norm,
        rope=rope.rope,
        attention=attention.attention,
        conv=conv.conv,
        delta_rule=delta_rule.delta_rule,
        readout=readout.readout,
    )


def triton_kernels(tiles: Tiles) -> Kernels:
    try:  # imported here, so that the CPU path runs where Triton does not install
        from ..kernels_triton import attention, conv, delta_rule, linear, norm, readout, rope
    except ImportError as error:
        raise StartupError(
            f"the Triton kernels cannot be imported ({error}). Install the triton package that goes with this build "
            "of torch, or pass --kernels torch for the slow reference kernels."
        ) from error
    return Kernels(
        linear=partial(linear.linear, tiles=tiles.gemm),
        linear_add=partial(linear.linear_add, tiles=tiles.gemm),
        linear_swiglu=partial(linear.linear_swiglu, tiles=tiles.gemm),
        linear_gelu=partial(linear.linear_gelu, tiles=tiles.gemm),
        layer_norm=partial(norm.layer_norm, launch=tiles.rowwise),
        rms_norm=partial(norm.rms_norm, launch=tiles.rowwise),
        gated_norm=partial(norm.gated_norm, launch=tiles.rowwise),
        rope=partial(rope.rope, launch=tiles.rowwise),
        attention=partial(attention.attention, tiles=tiles.attention),
        conv=partial(conv.conv, launch=tiles.rowwise),
        delta_rule=partial(delta_rule.delta_rule, solve=tiles.solve, scan=tiles.scan),
        readout=partial(readout.readout, launch=tiles.rowwise),
    )
