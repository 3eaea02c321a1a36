"""Finds the device that the model runs on, and chooses its kernels. Only this package asks which vendor made it.

A new GPU of a known vendor needs its tiles in that vendor's module, `cuda.py` or `rocm.py`. A new vendor needs a module
like those, and its name in `PlatformName` and `GPU_VENDORS`.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Literal

import torch

from oneread.errors import StartupError

from . import cpu, cuda, rocm, vendor
from .attentions import Attentions
from .device import Device
from .gemms import Candidate
from .kernels import cpu_kernels, torch_kernels, triton_kernels
from .platform import Platform, Quantization
from .tuning_table import TuningTable

__all__ = ["DtypeName", "KernelsName", "Platform", "PlatformName", "Quantization", "select_platform"]

PlatformName = Literal["auto", "rocm", "cuda", "cpu"]
KernelsName = Literal["auto", "triton", "hip", "cuda", "cpu", "torch"]
DtypeName = Literal["auto", "bfloat16", "float32"]

# Each module has `present()`, `find()` and `DRIVER_FILE`. "auto" takes the first whose GPU is present.
GPU_VENDORS = MappingProxyType({"rocm": rocm, "cuda": cuda})

log = logging.getLogger(__name__)


def select_platform(
    platform: PlatformName,
    kernels: KernelsName,
    dtype: DtypeName,
    quantization: Quantization | None = None,
    deterministic: bool = True,
) -> Platform:
    """Resolve the engine's settings to a `Platform`, or raise a `StartupError` that says what to install or change."""
    device = _find_device(platform)
    on_cpu = device.platform == "cpu"
    precision = torch.float32 if dtype == "float32" or (dtype == "auto" and on_cpu) else torch.bfloat16
    if on_cpu and kernels in ("auto", "cpu"):
        if isa := cpu.best_instruction_set():
            precision = cpu.default_dtype(isa) if dtype == "auto" else precision
            return Platform(device, precision, cpu_kernels(isa), quantization)
        problem = "the cpu kernels need an x86-64 CPU with AVX2, or an Arm CPU with the dot product instructions"
        if kernels == "cpu":
            raise StartupError(f"{problem}. Pass --kernels torch for the slow reference kernels.")
        log.warning("Using the slow reference kernels: %s.", problem)
    if kernels == "torch" or (kernels == "auto" and on_cpu):
        return Platform(device, precision, torch_kernels(), quantization)
    native = _native_gemms(device, kernels)
    if device.tiles is None or precision != torch.bfloat16:
        raise StartupError(
            f"the Triton kernels need bfloat16 on an AMD GPU that docs/rocm.md lists, or on an NVIDIA GPU from Ampere "
            f"on; this is {str(precision).removeprefix('torch.')} on {device.name}. Pass --kernels torch for the slow "
            "reference kernels."
        )
    table = TuningTable.for_device(*device.table_names)
    chosen = triton_kernels(device.tiles, native if deterministic else [*native, vendor.BLAS], table)
    if native and device.native and (attentions := device.native.attentions()):
        chosen = replace(chosen, attention=Attentions(device.native.name, attentions, chosen.attention))
    if native and device.native:
        chosen = device.native.quantisers(chosen)
    if device.native and kernels == device.native.name:
        chosen = device.native.prefer(chosen)
    if not deterministic:
        either = vendor.AttentionChoice(chosen.attention, table, chosen.sources()["attention"])
        # A vendor's GEMM may let the side GEMM start before its input is complete.
        chosen = replace(chosen, attention=either, side_linear=None)
    return Platform(device, precision, chosen, quantization)


def _native_gemms(device: Device, kernels: KernelsName) -> Sequence[Candidate]:
    """Return the hand-written GEMMs that `kernels` allows. A missing compiler is an error only if it names them."""
    if device.native and kernels == device.native.name:
        return device.native.gemms()
    if kernels not in ("auto", "triton"):
        raise StartupError(f"the {kernels} kernels are not written for {device.name}. Leave out --kernels.")
    try:
        return device.native.gemms() if device.native and kernels == "auto" else ()
    except StartupError as error:
        log.warning("Using Triton alone: %s", error)
        return ()


def _find_device(platform: PlatformName) -> Device:
    name = _best_platform() if platform == "auto" else platform
    device: Device = (cpu if name == "cpu" else GPU_VENDORS[name]).find()
    return device


def _best_platform() -> str:
    for name, module in GPU_VENDORS.items():
        if module.present():
            return name
    for name, module in GPU_VENDORS.items():
        if Path(module.DRIVER_FILE).exists():
            log.warning("A GPU driver is loaded, but torch cannot use it. Pass --platform %s to see why.", name)
    return "cpu"
