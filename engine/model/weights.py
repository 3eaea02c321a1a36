"""Sources of weights. Each gives one tensor at a time, so the host never holds a whole model."""

import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from ...errors import StartupError
from .checkpoint import INDEX, Checkpoint
from .config import Shape

LoadFormat = Literal["auto", "dummy"]
Weights = Callable[[str], Tensor]  # from a tensor's name to the tensor, on the device

READOUT = "readout.weight"  # the one tensor of READOUT_FILE
READOUT_FILE = "readout.safetensors"


def within(weights: Weights, prefix: str) -> Weights:
    return lambda name: weights(prefix + name)


def stored_names(checkpoint: Checkpoint) -> set[str]:
    return set(map(_plain_name, _shards(checkpoint)))


def stored_weights(checkpoint: Checkpoint, shapes: Mapping[str, Shape], device: torch.device) -> Weights:
    """Check every name and shape first: a fault in the last shard should not cost a whole load."""
    files = sorted(set(_shards(checkpoint).values()))
    if READOUT in shapes:
        files.append(READOUT_FILE)

    places: dict[str, tuple[Path, str]] = {}
    for path in checkpoint.fetch(files):
        with _opened(path) as shard:
            for key in shard.keys():  # noqa: SIM118 (a shard is not iterable)
                name = READOUT if path.name == READOUT_FILE else _plain_name(key)
                if name in shapes:
                    _check_tensor(f"{key} in {path}", shard.get_slice(key), shapes[name])
                    places[name] = path, key
    if missing := [name for name in shapes if name not in places]:
        raise StartupError(f"{checkpoint.name} lacks {len(missing)} tensor(s), the first being {missing[0]}")

    def read(name: str) -> Tensor:
        path, key = places[name]
        with _opened(path) as shard:
            tensor: Tensor = shard.get_tensor(key)
            return tensor.to(device, copy=True)  # a view would keep the shard mapped

    return read


def dummy_weights(shapes: Mapping[str, Shape], device: torch.device) -> Weights:
    """Random bf16 weights, seeded by name.

    With unit variance everywhere, answers hardly depend on the mask or on the state. So attention is made sharp and
    strong, and DeltaNet slow to forget, as in a trained model.
    """

    def draw(name: str) -> Tensor:
        shape = shapes[name]
        mean, spread = 0.0, 0.1
        if name.endswith(("embed_tokens.weight", "pos_embed.weight")):
            spread = 1.0
        elif len(shape) > 1:
            spread = (2.0 if "o_proj" in name else 1.0) / math.sqrt(math.prod(shape[1:]))
        elif re.search(r"(q_norm|linear_attn\.norm|merger\.norm|norm1|norm2)\.weight$", name):
            mean = 1.0
        elif name.endswith("A_log"):
            mean, spread = -3.5, 1.0
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(mean, spread, generator=generator)

    return draw


@contextmanager
def with_progress(weights: Weights, shapes: Mapping[str, Shape]) -> Iterator[Weights]:
    total = sum(map(math.prod, shapes.values()))
    with tqdm(desc="Loading", total=total, unit=" weights", unit_scale=True, leave=False, disable=None) as bar:

        def counted(name: str) -> Tensor:
            tensor = weights(name)
            bar.update(tensor.numel())
            return tensor

        yield counted


def _shards(checkpoint: Checkpoint) -> dict[str, str]:
    """The file that holds each tensor."""
    if checkpoint.has(INDEX):
        return dict(checkpoint.json(INDEX).get("weight_map", {}))
    [path] = checkpoint.fetch(["model.safetensors"])
    with _opened(path) as shard:
        return dict.fromkeys(shard.keys(), path.name)


def _plain_name(key: str) -> str:
    return key.removeprefix("model.").removeprefix("language_model.")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as shard:
            yield shard
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is damaged or incomplete ({error}). Download it again.") from error


def _check_tensor(where: str, header: Any, shape: Shape) -> None:
    if tuple(header.get_shape()) != shape:
        raise StartupError(f"{where} has shape {header.get_shape()}, but config.json implies {list(shape)}")
    if header.get_dtype() not in ("BF16", "F16", "F32"):
        raise StartupError(f"{where} is stored as {header.get_dtype()}; only BF16, F16 and F32 can be loaded")
