"""Launches the GEMM in gemm.cu, which gives the same bits as the Triton GEMMs."""

from math import ceil
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from oneread.ops.tables import Rows
from oneread.ops.types import PANEL, Activation, Epilogue, Int8Rows, Int8Weight, PackedWeight, Weight

from .gemm_source import EPILOGUES, ONE_GROUP, Grouping, Tile, Variant
from .launch import Kernel, tensor_map

SQUARE = 16  # The number of output columns must be a multiple of this.
USUAL_GROUPINGS = MappingProxyType(
    {
        "fp8": Grouping(ONE_GROUP, torch.bfloat16),
        "int4": Grouping(128, torch.bfloat16),
        "nvfp4": Grouping(16, torch.float8_e4m3fn),
    }
)


class Gemm:
    """The `linear` op with one tile, in one precision. It compiles each variant at first use.

    It reads the weight while the previous kernel is still running, so that kernel must not be the one that writes it.
    """

    def __init__(self, tile: Tile, precision: str) -> None:
        self.tile = tile
        self.precision = precision
        self._cluster = tile.sharers * tile.split
        # Each kernel is stored with the number of its clusters that the GPU runs at once.
        self._kernels: dict[Variant, tuple[Kernel, int]] = {}

    def __call__(
        self, x: Activation, weight: Weight, bias: Tensor | None, out: Tensor, epilogue: Epilogue, rows: Rows[Tensor]
    ) -> None:
        tile = self.tile
        values, x_scales = (x.values, x.scales) if isinstance(x, Int8Rows) else (x, None)
        variant = Variant(tile, self.precision, epilogue, len(values) // len(x), _grouping(weight))
        kernel, resident = self._kernel(variant)
        column_values = bias
        if isinstance(weight, Int8Weight):
            assert bias is None
            column_values = weight.scales
        panels = _in_panels(values)
        # Sharers load half of a stage each.
        height = tile.rows // tile.sharers if variant.panels == 1 else tile.rows
        tiles = ceil(len(values) / tile.rows) * ceil(len(weight) / (tile.sharers * tile.columns))
        kernel(
            self._cluster * (tiles if tile.split > 1 else min(tiles, resident)),  # A split cluster takes only one tile.
            tensor_map(panels, [ceil(variant.panels / tile.sharers), height, PANEL // values.itemsize]),
            *_weight_maps(weight, variant),
            x_scales, column_values, weight.global_scales if isinstance(weight, PackedWeight) else None,
            out, rows.count, len(weight), ceil(len(panels) / variant.panels), out.stride(0),
        )  # fmt: skip

    def suits(self, epilogue: str, columns: int, depth: int) -> bool:
        # Each block of a split needs a stage of its own to multiply.
        least_depth = (self.tile.split - 1) * Variant(self.tile, self.precision, epilogue).channels
        in_whole_panels = self.precision == "int8" or 2 * depth % PANEL == 0
        return epilogue in EPILOGUES and columns % SQUARE == 0 and depth > least_depth and in_whole_panels

    def precompile(self, epilogue: str, planes: int = 1) -> bytes:
        """Compile a variant before its first use. Packed weights are taken to have their usual groups."""
        return Variant(self.tile, self.precision, epilogue, planes, USUAL_GROUPINGS.get(self.precision)).cubin()

    def _kernel(self, variant: Variant) -> tuple[Kernel, int]:
        if variant not in self._kernels:
            threads = 128 * (self.tile.groups + 1)
            shared_bytes = variant.shared_bytes(variant.stages)
            kernel = Kernel(variant.cubin(), "hopper_gemm", threads, shared_bytes, self._cluster, overlap=True)
            self._kernels[variant] = kernel, kernel.resident_clusters(self._cluster)
        return self._kernels[variant]


def _grouping(weight: Weight) -> Grouping | None:
    if not isinstance(weight, PackedWeight):
        return None
    size = ONE_GROUP if weight.group_size >= weight.channels else weight.group_size
    return Grouping(size, weight.scale_dtype, weight.zero_points is not None)


def _in_panels(matrix: Tensor) -> Tensor:
    """View a matrix as [panels, rows, 128 bytes]. An int8 row's last panel may run into its padding, and meet zeros."""
    width = PANEL // matrix.itemsize
    return matrix.as_strided((ceil(matrix.shape[1] / width), len(matrix), width), (width, matrix.stride(0), 1))


def _weight_maps(weight: Weight, variant: Variant) -> list[Any]:
    """Return the descriptors of the codes, the scales and the zero points. The first stands in for any absent."""
    columns = variant.tile.columns
    if not isinstance(weight, PackedWeight):
        panels = weight.panels if isinstance(weight, Int8Weight) else weight
        assert isinstance(panels, Tensor)
        panels = panels if panels.dim() == 3 else _in_panels(panels)
        return [tensor_map(panels, [variant.panels, columns, panels.shape[2]])] * 3
    assert variant.grouping
    scale_words, zero_point_words = variant.grouping.words(variant.channels)
    codes = tensor_map(weight.codes, [variant.channels // PANEL, columns, weight.codes.shape[2]])
    scales = tensor_map(weight.scales[None], [1, scale_words, columns])
    if weight.zero_points is None:
        return [codes, scales, codes]
    return [codes, scales, tensor_map(weight.zero_points[None], [1, zero_point_words, columns])]
