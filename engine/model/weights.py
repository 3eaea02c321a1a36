"""Sources of weights. Each gives one tensor at a time, so the host never holds a whole model."""

import math
import re
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from ...errors import StartupError
from .checkpoint import INDEX, Checkpoint
from .compressed import Compression, Part
from .config import Shape

LoadFormat = Literal["auto", "dummy"]
Weights = Callable[[str], Tensor]  # from a tensor's name to the tensor, on the device

READOUT = "readout.weight"  # the one tensor of READOUT_FILE
READOUT_FILE = "readout.safetensors"
LONE_SHARD = "model.safetensors"  # where there is no index


class _Header(NamedTuple):
    path: Path
    key: str
    shape: Shape
    dtype: str


def within(weights: Weights, prefix: str) -> Weights:
    return lambda name: weights(prefix + name)


def may_hold(checkpoint: Checkpoint, prefix: str) -> bool:
    """Whether any tensor's name starts so. It downloads nothing: a lone shard that is not here yet may hold any."""
    if not checkpoint.has(INDEX) and not checkpoint.has(LONE_SHARD):
        return True
    names = _index(checkpoint) if checkpoint.has(INDEX) else _headers([checkpoint.path(LONE_SHARD)])
    return any(_plain_name(name).startswith(prefix) for name in names)


def fetch_shards(checkpoint: Checkpoint) -> list[Path]:
    return checkpoint.fetch(sorted(set(_index(checkpoint).values())) if checkpoint.has(INDEX) else [LONE_SHARD])


def stored_weights(
    checkpoint: Checkpoint, shapes: Mapping[str, Shape], compression: Compression | None, device: torch.device
) -> Weights:
    """Check every name and shape first: a fault in the last shard should not cost a whole load."""
    stored = _headers(fetch_shards(checkpoint) + checkpoint.fetch([READOUT_FILE] if READOUT in shapes else []))
    coded: dict[str, dict[str, Part]] = {}
    wanted: dict[str, Part] = {}
    for name, shape in shapes.items():
        if compression and len(shape) == 2 and {f"{name}_scale", f"{name}_packed"} & stored.keys():
            coded[name] = compression.parts(*shape)
        wanted |= {name + suffix: part for suffix, part in coded.get(name, {"": Part(shape)}).items()}
    _check_tensors(checkpoint, stored, wanted, shapes)

    def read(name: str) -> Tensor:
        with _opened(stored[name].path) as shard:
            tensor: Tensor = shard.get_tensor(stored[name].key)
            return tensor.to(device, copy=True)  # a view would keep the shard mapped

    def decoded(name: str) -> Tensor:
        if compression and name in coded:
            return compression.decode({suffix: read(name + suffix) for suffix in coded[name]}, *shapes[name])
        return read(name)

    return decoded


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


def _index(checkpoint: Checkpoint) -> dict[str, str]:
    """The shard that holds each tensor."""
    return dict(checkpoint.json(INDEX).get("weight_map", {}))


def _headers(paths: Iterable[Path]) -> dict[str, _Header]:
    headers = {}
    for path in paths:
        with _opened(path) as shard:
            for key in shard.keys():  # noqa: SIM118 (a shard is not iterable)
                name, tensor = READOUT if path.name == READOUT_FILE else _plain_name(key), shard.get_slice(key)
                headers[name] = _Header(path, key, tuple(tensor.get_shape()), tensor.get_dtype())
    return headers


def _plain_name(key: str) -> str:
    return key.removeprefix("model.").removeprefix("language_model.")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as shard:
            yield shard
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is damaged or incomplete ({error}). Download it again.") from error


def _check_tensors(
    checkpoint: Checkpoint, stored: Mapping[str, _Header], wanted: Mapping[str, Part], weights: Container[str]
) -> None:
    for name, (path, key, shape, dtype) in stored.items():
        if part := wanted.get(name):
            if dtype not in part.dtypes:
                raise StartupError(f"{key} in {path} is stored as {dtype}, and must be {' or '.join(part.dtypes)}")
            if (shape or (1,)) != part.shape:
                raise StartupError(
                    f"{key} in {path} has shape {list(shape)}, but config.json implies {list(part.shape)}"
                )
        else:  # to pass over a weight's scales, zero points or column order would give wrong answers
            layer, _, suffix = name.partition(".weight_")
            if f"{layer}.weight" in weights and suffix not in ("", "shape"):
                raise StartupError(f"{key} in {path} is part of a compression that config.json does not describe")
    if missing := [name for name in wanted if name not in stored]:
        raise StartupError(f"{checkpoint.name} lacks {len(missing)} tensor(s), the first being {missing[0]}")
