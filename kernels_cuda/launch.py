"""Launches a cubin's kernel on torch's current stream, so that CUDA graphs capture it."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from .compiler import checked

Attribute = driver.CUlaunchAttributeID


class Kernel:
    """A loaded kernel. With `overlap` it may start before the previous kernel ends, and must itself wait for that.

    `cluster` is the number of blocks in a cluster, or 0 for no clusters.
    """

    def __init__(
        self, cubin: bytes, name: str, threads: int, shared_bytes: int = 0, cluster: int = 0, overlap: bool = False
    ) -> None:
        self._threads = threads
        self._shared_bytes = shared_bytes
        self._function = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(cubin)), name.encode()))
        max_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(self._function, max_shared, shared_bytes))

        clustered = driver.CUlaunchAttribute()
        early = driver.CUlaunchAttribute()
        clustered.id = Attribute.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        clustered.value.clusterDim.x = cluster
        clustered.value.clusterDim.y = 1
        clustered.value.clusterDim.z = 1
        early.id = Attribute.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = int(overlap)
        self._attributes = [early, clustered] if cluster else [early]

    def resident_clusters(self, cluster: int) -> int:
        """Return how many clusters the GPU runs at once. A cluster lies within one GPC, so some SMs may be unused."""
        return int(checked(driver.cuOccupancyMaxActiveClusters(self._function, self._config(cluster))))

    def __call__(self, blocks: int, *arguments: Any) -> None:
        """Launch the kernel. An argument is a tensor, None for a null pointer, an int, a float or a tensor map."""
        values = [_c_value(argument) for argument in arguments]
        addresses = [
            value.getPtr() if isinstance(value, driver.CUtensorMap) else ctypes.addressof(value) for value in values
        ]
        pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        checked(driver.cuLaunchKernelEx(self._config(blocks), self._function, ctypes.addressof(pointers), 0))

    def _config(self, blocks: int) -> Any:
        config = driver.CUlaunchConfig()
        config.gridDimX = blocks
        config.gridDimY = 1
        config.gridDimZ = 1
        config.blockDimX = self._threads
        config.blockDimY = 1
        config.blockDimZ = 1
        config.sharedMemBytes = self._shared_bytes
        config.hStream = torch.cuda.current_stream().cuda_stream
        config.attrs = self._attributes
        config.numAttrs = len(self._attributes)
        return config


def tensor_map(tensor: Tensor, box: Sequence[int]) -> Any:
    """Return a TMA descriptor that cuts boxes from a tensor. Their rows are swizzled if they have 64 or 128 bytes."""
    swizzle = {64: "64B", 128: "128B"}.get(box[-1] * tensor.itemsize, "NONE")
    return checked(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * tensor.itemsize}"),
            tensor.dim(),
            tensor.data_ptr(),
            [driver.cuuint64_t(size) for size in reversed(tensor.shape)],
            [driver.cuuint64_t(stride * tensor.itemsize) for stride in reversed(tensor.stride()[:-1])],
            [driver.cuuint32_t(size) for size in reversed(box)],
            [driver.cuuint32_t(1)] * tensor.dim(),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


def _c_value(argument: Any) -> Any:
    match argument:
        case Tensor():
            return ctypes.c_void_p(argument.data_ptr())
        case None:
            return ctypes.c_void_p()
        case int():
            return ctypes.c_int(argument)
        case float():
            return ctypes.c_float(argument)
    return argument
