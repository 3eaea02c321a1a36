"""Copies between the host and the device that are queued like kernels, so that the host does not wait for them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Download(NamedTuple):
    """Tensors that are on their way to the host."""

    is_ready: Callable[[], bool]
    wait: Callable[[], list[np.ndarray]]


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy in host memory, from which `copy_` with `non_blocking` can reach the device without waiting."""
    tensor = torch.from_numpy(array)
    return tensor.clone() if device.type == "cpu" else tensor.pin_memory()


class StagingBuffer:
    """Host memory for one `staged` copy, which is allocated beforehand because that is slow.

    Use it once: torch keeps pinned memory from being reused until the device has read it.
    """

    def __init__(self, like: Tensor) -> None:
        self.tensor = torch.empty(like.shape, dtype=like.dtype, pin_memory=like.device.type != "cpu")
        self.array = self.tensor.numpy()


def download(tensors: Sequence[Tensor]) -> Download:
    """Work that is queued after this call may overwrite the tensors."""
    arrays = [tensor.to("cpu", non_blocking=True, copy=True).numpy() for tensor in tensors]
    device = tensors[0].device
    if device.type == "cpu":
        return Download(lambda: True, lambda: arrays)
    arrived = torch.Event(device)
    arrived.record()

    def wait() -> list[np.ndarray]:
        arrived.synchronize()
        return arrays

    return Download(arrived.query, wait)
