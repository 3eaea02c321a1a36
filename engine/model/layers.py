"""The layers that work on each row alone."""

import torch
from torch import Tensor

from ...kernels_torch.tables import Rows
from ...platforms import Platform
from .config import DecoderConfig
from .weights import Weights


def norm_gain(weight: Tensor, config: DecoderConfig) -> Tensor:
    return weight.float() + 1 if config.is_qwen else weight.float()


class Linear:
    def __init__(self, weight: Tensor, platform: Platform, bias: Tensor | None = None) -> None:
        self.weight, self.kernels = platform.pack(weight), platform.kernels
        self.bias = None if bias is None else bias.float()

    def __call__(self, x: Tensor, rows: Rows[Tensor]) -> Tensor:
        return self.kernels.linear(x, self.weight, self.bias, rows)

    def add_to(self, residual: Tensor, x: Tensor, rows: Rows[Tensor]) -> None:
        self.kernels.linear_add(x, self.weight, self.bias, residual, rows)

    def swiglu(self, x: Tensor, rows: Rows[Tensor]) -> Tensor:
        return self.kernels.linear_swiglu(x, self.weight, rows)

    def gelu(self, x: Tensor, rows: Rows[Tensor], exact: bool) -> Tensor:
        return self.kernels.linear_gelu(x, self.weight, self.bias, exact, rows)


class RMSNorm:
    """From the fp32 residual stream to the model's precision."""

    def __init__(self, weight: Tensor, config: DecoderConfig, platform: Platform) -> None:
        self.gain, self.eps, self.platform = norm_gain(weight, config), config.rms_norm_eps, platform

    def __call__(self, x: Tensor, rows: Rows[Tensor]) -> Tensor:
        return self.platform.kernels.rms_norm(x, self.gain, self.eps, self.platform.dtype, rows)


class MLP:
    def __init__(self, weights: Weights, platform: Platform) -> None:
        alternating = torch.stack([weights("gate_proj.weight"), weights("up_proj.weight")], 1).flatten(0, 1)
        self.gate_up = Linear(alternating, platform)
        self.down = Linear(weights("down_proj.weight"), platform)

    def add_to(self, residual: Tensor, x: Tensor, rows: Rows[Tensor]) -> None:
        self.down.add_to(residual, self.gate_up.swiglu(x, rows), rows)
