"""Where the model runs. This is the only package that asks which vendor made the device."""

import logging
from pathlib import Path
from typing import Literal

import torch

from ..errors import StartupError, check_choice
from . import cpu, cuda, rocm
from .device import Device
from .kernels import torch_kernels, triton_kernels
from .platform import Platform

__all__ = ["DtypeName", "KernelsName", "Platform", "PlatformName", "select_platform"]

PlatformName = Literal["auto", "rocm", "cuda", "cpu"]
KernelsName = Literal["auto", "triton", "torch"]
DtypeName = Literal["auto", "bfloat16", "float32"]

log = logging.getLogger(__name__)


def select_platform(platform: PlatformName, kernels: KernelsName, dtype: DtypeName) -> Platform:
    check_choice("platform", platform, PlatformName)
    check_choice("kernels", kernels, KernelsName)
    check_choice("dtype", dtype, DtypeName)
    device = {"auto": _best_device, "rocm": rocm.find, "cuda": cuda.find, "cpu": cpu.find}[platform]()
    on_cpu = device.platform == "cpu"
    precision = torch.float32 if dtype == "float32" or (dtype == "auto" and on_cpu) else torch.bfloat16
    if kernels == "torch" or (kernels == "auto" and on_cpu):
        return Platform(device, precision, torch_kernels())
    if device.tiles is None or precision != torch.bfloat16:
        raise StartupError(
            f"the Triton kernels need bfloat16 on an AMD Instinct GPU, or on an NVIDIA GPU from Ampere on; this is "
            f"{str(precision).removeprefix('torch.')} on {device.name}. Pass --kernels torch for the slow reference "
            "kernels."
        )
    return Platform(device, precision, triton_kernels(device.tiles))


def _best_device() -> Device:
    if rocm.present():
        return rocm.find()
    if cuda.present():
        return cuda.find()
    for driver, name in (("/dev/kfd", "rocm"), ("/dev/nvidiactl", "cuda")):
        if Path(driver).exists():
            log.warning("A GPU driver is loaded, but torch cannot use it. Pass --platform %s to see why.", name)
    return cpu.find()
