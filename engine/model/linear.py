"""Linear layers, and their row-parallel forms. Each has a method from `linear_methods.py` that holds its weight."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from oneread.ops.tables import Rows
from oneread.ops.types import Activation, Epilogue, Int8Rows, Int8Weight
from oneread.platforms import Platform
from oneread.platforms.group import TensorParallelGroup

from .linear_methods import LinearMethod, UnquantisedMethod, linear_method
from .matrices import Matrix


class Linear:
    """A linear layer with an [outputs, inputs] weight. It is unquantised, unless it is given another method."""

    channels: slice | None = None  # A row-parallel layer holds only these inputs.

    def __init__(
        self, weight: Matrix, platform: Platform, bias: Tensor | None = None, method: LinearMethod | None = None
    ) -> None:
        self.platform = platform
        self.method = method or UnquantisedMethod(platform)
        self.outputs, self.inputs = weight.shape
        self.weight = self.method.load(weight, self.channels)
        self.bias = None if bias is None else bias.float()

    def __call__(self, x: Activation, rows: Rows[Tensor], epilogue: Epilogue = "store") -> Tensor:
        out = self.platform.empty(len(x), self.outputs // 2 if epilogue == "swiglu" else self.outputs)
        self.platform.kernels.linear(self.method.operand(x, rows), self.weight, self.bias, out, epilogue, rows)
        return out

    def beside(self, narrow: "Linear", x: Activation, rows: Rows[Tensor]) -> tuple[Tensor, Tensor]:
        """Return this layer's output, and that of a narrow unquantised layer, which runs at the same time if it can."""
        side_linear = self.platform.kernels.side_linear
        if not side_linear:
            return self(x, rows), narrow(x, rows)
        plain = narrow.method.operand(x, rows)
        assert isinstance(plain, Tensor)
        assert isinstance(narrow.weight, Tensor)
        narrow_out = self.platform.empty(len(x), narrow.outputs)
        out = self(x, rows)
        side_linear(plain, narrow.weight, narrow_out, rows)
        return out, narrow_out

    def add_to(self, residual: Tensor, x: Activation, rows: Rows[Tensor]) -> None:
        """Add the layer's output to the fp32 residual, in place."""
        self.platform.kernels.linear(self.method.operand(x, rows), self.weight, self.bias, residual, "add", rows)


class RowParallelLinear(Linear):
    """Each rank holds a slice of the input channels, and the products are all-reduced.

    They are added in fp32, which rounds differently from one GPU's single sum.
    """

    def __init__(self, weight: Matrix, platform: Platform, group: TensorParallelGroup) -> None:
        self.group = group
        self.channels = group.shard(weight.shape[1])
        super().__init__(weight, platform, method=linear_method(weight, platform))

    def add_to(self, residual: Tensor, x: Activation, rows: Rows[Tensor]) -> None:
        product = torch.zeros_like(residual)
        super().add_to(product, x, rows)
        self.group.all_reduce(product)
        residual += product


class RowParallelInt8Linear(RowParallelLinear):
    """The ranks use the scales of whole rows and all-reduce their int32 sums, so they get exactly one GPU's bits."""

    weight: Int8Weight

    def add_to(self, residual: Tensor, x: Activation, rows: Rows[Tensor]) -> None:
        kernels = self.platform.kernels
        if not isinstance(x, Int8Rows):
            x = on_shared_scales(partial(kernels.quantise, x, rows), self.group)
        sums = residual.new_empty(len(x.values), self.outputs, dtype=torch.int32)
        kernels.linear(x, self.weight, None, sums, "partial", rows)
        self.group.all_reduce(sums)
        kernels.add_sums(residual, sums, x.scales, self.weight.scales, rows)


def on_shared_scales(quantise: Callable[..., Int8Rows], group: TensorParallelGroup | None) -> Int8Rows:
    """Quantise an activation so that all ranks use the same scale for a row.

    A rank has only a part of each row. It quantises that twice: once to find its own scale, and again with the largest
    of all the ranks' scales.
    """
    local = quantise()
    if not group:
        return local
    scales = local.scales.abs()
    group.all_reduce_max(scales.view(torch.int32))  # Compared as integers, a NaN is larger than any number.
    return quantise(scales)


def projection(weight: Matrix, platform: Platform) -> Linear:
    """Make a layer for one of the decoder's large matrices. Only these are quantised."""
    return Linear(weight, platform, method=linear_method(weight, platform))


def row_parallel_linear(weight: Matrix, platform: Platform) -> Linear:
    """Make the projection that ends a mixer or an MLP. Under tensor parallelism, its output is all-reduced."""
    if not platform.group:
        return projection(weight, platform)
    return (RowParallelInt8Linear if platform.quantization else RowParallelLinear)(weight, platform, platform.group)
