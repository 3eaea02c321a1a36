"""Loads weights from safetensors files, or draws random ones.

Each source gives one tensor at a time, so the host never holds a whole model.
"""

import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from oneread.errors import StartupError
from oneread.kernels_torch.packed import random_packed

from .checkpoint import INDEX, Checkpoint
from .config import Shape
from .experts_config import is_stacked, stored_by_expert
from .matrices import Matrix, decoded
from .tensor_names import LM_HEAD, check_names, plain_name, stored_schemes
from .weight_formats import Compression, Scheme, StoredTensor

LoadFormat = Literal["auto", "dummy"]
Weights = Callable[[str], Tensor]  # This maps a tensor's name to the tensor, on the device.
StoredWeights = Callable[[str], Matrix]  # This leaves a quantised matrix packed.
Loaded = TypeVar("Loaded")

READOUT = "readout.weight"  # This is our name for the one tensor in READOUT_FILE.
READOUT_FILE = "readout.safetensors"
SINGLE_SHARD = "model.safetensors"  # A checkpoint with no index keeps all its weights in this file.
PIECE_BYTES = 128 * 2**20


class _Index(BaseModel):
    weight_map: dict[str, str]


class _Header(NamedTuple):
    path: Path
    key: str
    shape: Shape
    dtype: str


def within(weights: Callable[[str], Loaded], prefix: str) -> Callable[[str], Loaded]:
    return lambda name: weights(prefix + name)


def decoding(weights: StoredWeights) -> Weights:
    return lambda name: decoded(weights(name))


def may_hold(checkpoint: Checkpoint, prefix: str) -> bool:
    """Whether any tensor's name may have this prefix. Nothing is downloaded, so an absent shard may hold any."""
    if not checkpoint.has(INDEX) and not checkpoint.has(SINGLE_SHARD):
        return True
    names = _index(checkpoint) if checkpoint.has(INDEX) else _headers([checkpoint.path(SINGLE_SHARD)])
    return any(plain_name(name).startswith(prefix) for name in names)


def fetch_shards(checkpoint: Checkpoint) -> list[Path]:
    if checkpoint.has(INDEX):
        shards = sorted(set(_index(checkpoint).values()))
        if checkpoint.has(SINGLE_SHARD) and SINGLE_SHARD not in shards:
            raise StartupError(
                f"{checkpoint.name} has two sets of weights: {SINGLE_SHARD}, and the shards that {INDEX} lists. Remove "
                "the older one."
            )
        return checkpoint.fetch(shards)
    checkpoint.download([SINGLE_SHARD])
    if checkpoint.has(SINGLE_SHARD):
        return [checkpoint.path(SINGLE_SHARD)]
    shards = sorted(path.name for path in checkpoint.folder.glob("*.safetensors") if path.name != READOUT_FILE)
    if shards:
        raise StartupError(f"{checkpoint.name} has shards such as {shards[0]}, but no {INDEX} to list them")
    raise StartupError(
        f"{checkpoint.name} has no {INDEX} to list its shards, and no {SINGLE_SHARD} (looked in {checkpoint.folder})"
    )


def fetch_weights(checkpoint: Checkpoint, shapes: Mapping[str, Shape], compression: Compression | None) -> list[Path]:
    """Fetch every file of weights. If there is an index, the tensors' names are checked before any download."""
    if checkpoint.has(INDEX):
        listed = {plain_name(key): f"{key} in {shard}" for key, shard in _index(checkpoint).items()}
        in_shards = {name: shape for name, shape in shapes.items() if name != READOUT}
        check_names(checkpoint.name, listed, in_shards, compression)
    return fetch_shards(checkpoint) + checkpoint.fetch([READOUT_FILE] if READOUT in shapes else [])


def stored_weights(
    model: str,
    files: Iterable[Path],
    shapes: Mapping[str, Shape],
    compression: Compression | None,
    device: torch.device,
    has_decision_head: bool = False,
) -> StoredWeights:
    """Return the weights in these files. Names and shapes are checked first, so a bad shard does not cost a load."""
    stored = _headers(files)
    locations = {name: f"{header.key} in {header.path}" for name, header in stored.items()}
    _check_tensors(stored, check_names(model, locations, shapes, compression))
    if LM_HEAD in stored and LM_HEAD not in shapes and READOUT not in shapes and not has_decision_head:
        _check_tied(stored[LM_HEAD], stored["embed_tokens.weight"])
    schemes = stored_schemes(stored, shapes, compression)
    by_expert = stored_by_expert(stored, shapes)

    def read(name: str) -> Tensor:
        with _opened(stored[name].path) as shard:
            return _copied(shard.get_tensor(stored[name].key), device)

    def read_matrix(name: str) -> Matrix:
        if name in by_expert:
            return _read_together([stored[piece] for piece in by_expert[name]], device).view(shapes[name])
        if name not in schemes:
            return read(name)
        tensors = {suffix: read(name + suffix) for suffix in schemes[name].stored_tensors(*shapes[name])}
        return schemes[name].read(name, tensors, *shapes[name])

    return read_matrix


def dummy_weights(
    shapes: Mapping[str, Shape], device: torch.device, schemes: Mapping[str, Scheme] = MappingProxyType({})
) -> StoredWeights:
    """Return random weights, each seeded by its name. Those that have a scheme are packed, and the others bf16.

    With unit variance everywhere, answers hardly depend on the mask or on the state. So attention is made sharp and
    strong, and DeltaNet slow to forget, as in a trained model.
    """

    def draw(name: str) -> Matrix:
        shape = shapes[name]
        mean = 0.0
        spread = 0.1
        if name.endswith(("embed_tokens.weight", "pos_embed.weight")):
            spread = 1.0
        elif is_stacked(name):
            spread = 1 / math.sqrt(shape[-1])
        elif len(shape) > 1:
            spread = (2.0 if "o_proj" in name else 1.0) / math.sqrt(math.prod(shape[1:]))
        elif re.search(r"(q_norm|linear_attn\.norm|merger\.norm|norm1|norm2)\.weight$", name):
            mean = 1.0
        elif name.endswith("A_log"):
            mean = -3.5
            spread = 1.0
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        if scheme := schemes.get(name):
            group_size = scheme.channels_per_scale(shape[1])
            return random_packed(scheme.format, shape, group_size, scheme.symmetric, spread, generator)
        return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(mean, spread, generator=generator)

    return draw


@contextmanager
def with_progress(weights: StoredWeights, shapes: Mapping[str, Shape]) -> Iterator[StoredWeights]:
    total = sum(map(math.prod, shapes.values()))
    with tqdm(desc="Loading", total=total, unit=" weights", unit_scale=True, leave=False, disable=None) as bar:

        def counted(name: str) -> Matrix:
            tensor = weights(name)
            bar.update(math.prod(tensor.shape))
            return tensor

        yield counted


def _index(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the name of the shard that holds each tensor."""
    return checkpoint.parse(_Index, INDEX).weight_map


def _headers(paths: Iterable[Path]) -> dict[str, _Header]:
    headers: dict[str, _Header] = {}
    for path in paths:
        with _opened(path) as shard:
            keys = shard.keys()
            for key in keys:
                name = plain_name(key)
                if path.name == READOUT_FILE:
                    name = READOUT if len(keys) == 1 else f"readout.{key}"
                if name in headers:
                    raise StartupError(f"{name} is stored twice: in {headers[name].path}, and as {key} in {path}")
                tensor = shard.get_slice(key)
                headers[name] = _Header(path, key, tuple(tensor.get_shape()), tensor.get_dtype())
    return headers


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as shard:
            yield shard
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is damaged or incomplete ({error}). Download it again.") from error


def _copied(mapped: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor out of its file. A view would keep the shard mapped.

    For a GPU it goes through pinned memory. All of torch's threads then read the disk, while the last piece is sent.
    """
    if device.type == "cpu":
        return mapped.clone()
    tensor = torch.empty_like(mapped, device=device)
    targets, pieces = (each.flatten().view(torch.uint8).split(PIECE_BYTES) for each in (tensor, mapped))
    for target, piece in zip(targets, pieces, strict=True):
        pinned = piece.pin_memory()
        torch.cuda.current_stream(device).synchronize()  # Otherwise pinned pieces could pile up behind a busy GPU.
        target.copy_(pinned, non_blocking=True)
    return tensor


def _read_together(headers: Sequence[_Header], device: torch.device) -> Tensor:
    """Stack tensors of one shape. Each shard is opened once, because its header may list thousands of tensors."""
    dtype = torch.bfloat16 if all(header.dtype == "BF16" for header in headers) else torch.float32
    stack = torch.empty(len(headers), *headers[0].shape, dtype=dtype, device=device)
    by_shard = sorted(enumerate(headers), key=lambda item: item[1].path)
    for path, items in groupby(by_shard, lambda item: item[1].path):
        with _opened(path) as shard:
            for index, header in items:
                stack[index] = shard.get_tensor(header.key)
    return stack


def _check_tensors(stored: Mapping[str, _Header], wanted: Mapping[str, StoredTensor]) -> None:
    for name, expected in wanted.items():
        path, key, shape, dtype = stored[name]
        if dtype not in expected.dtypes:
            raise StartupError(f"{key} in {path} is stored as {dtype}, and must be {' or '.join(expected.dtypes)}")
        if (shape or (1,)) != expected.shape:
            raise StartupError(
                f"{key} in {path} has shape {list(shape)}, but config.json implies {list(expected.shape)}"
            )


def _check_tied(head: _Header, embeddings: _Header) -> None:
    """Refuse a stored LM head that would be ignored, unless it is a copy of the embeddings."""
    with _opened(head.path) as head_shard, _opened(embeddings.path) as embeddings_shard:
        if not torch.equal(head_shard.get_tensor(head.key), embeddings_shard.get_tensor(embeddings.key)):
            raise StartupError(
                f"{head.key} in {head.path} differs from the embeddings, yet config.json has tie_word_embeddings. Set "
                "that to false."
            )
