"""Runs pictures through the vision tower, and caches their embeddings by content."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from oneread.engine.batching.layout import Layout
from oneread.engine.batching.planner import plan
from oneread.engine.batching.segments import BatchSize, Segment
from oneread.engine.media.picture import CELL, MAX_PATCHES, MERGE, Picture
from oneread.engine.media.pixels import in_token_order
from oneread.engine.model.vision import VisionTower
from oneread.engine.model.vision_config import VisionConfig
from oneread.engine.resumable import Resumable, finish
from oneread.ops.tables import CHUNK
from oneread.platforms import Platform

from .capture import GraphCapturer
from .pacing import eager_steps_ahead
from .piecewise import SharedHidden
from .transfers import staged
from .vision_graph import VisionGraph

CACHE_BYTES = 512 * 2**20
# Every eager batch has this one capacity, so no new size of picture compiles a kernel. Surplus programs return at once.
CAPACITY = BatchSize(MAX_PATCHES, 2 * MAX_PATCHES // CHUNK, reads=1)
# Graphs have these smaller ones too, so that the GEMMs' tiles suit the batch. They are few, as each slows start-up.
SMALLER_BUCKETS = tuple(BatchSize(rows, 2 * rows // CHUNK, reads=1) for rows in (512, 1024, 2048, 4096))


class VisionRunner:
    def __init__(self, tower: VisionTower, cache_bytes: int = CACHE_BYTES) -> None:
        self.tower = tower
        self.device = tower.platform.device.torch_device
        self.cache_bytes = cache_bytes
        self.bytes_per_token = tower.config.out_hidden_size * tower.platform.dtype.itemsize
        self.graphs: dict[Layout, VisionGraph] = {}
        self._buckets = [CAPACITY]
        self._cache: OrderedDict[bytes, Tensor] = OrderedDict()  # by digest, least recently used first
        self._cached_bytes = 0
        # A request keeps its own embeddings through all of its prefills, whatever the cache evicts meanwhile.
        self.features: WeakKeyDictionary[Picture, Tensor] = WeakKeyDictionary()

    @property
    def steps_ahead(self) -> int:
        """How many of `encode`'s steps the device's queue should hold."""
        return 1 if self.graphs else eager_steps_ahead(MAX_PATCHES)

    def encode(self, pictures: Iterable[Picture]) -> Resumable[None]:
        """Put each picture's [tokens, hidden] embeddings in `features`."""
        missing: dict[bytes, list[Picture]] = {}
        for picture in pictures:
            if picture.digest in self._cache:
                self._cache.move_to_end(picture.digest)
                self.features[picture] = self._cache[picture.digest]
            elif picture not in self.features:
                missing.setdefault(picture.digest, []).append(picture)
        for index, batch in enumerate(_batches([alike[0] for alike in missing.values()])):
            if index:
                yield
            for picture, features in zip(batch, (yield from self._run(batch, self._buckets)), strict=True):
                self.features.update(dict.fromkeys(missing[picture.digest], features))
                self._store(picture.digest, features)

    def warm_up(self, capturer: GraphCapturer | None = None) -> None:
        """Compile the kernels. Given a capturer, also capture each bucket's graphs, the largest first."""
        blank = Picture((CELL, CELL))
        blank.fill([np.zeros((CELL, CELL, 3), np.uint8)])
        if capturer:
            self._buckets = [*SMALLER_BUCKETS, CAPACITY]
            hidden = SharedHidden(CAPACITY.rows, self.tower.config.hidden_size, self.device)
            for bucket in reversed(self._buckets):
                planned = plan([_patch_segment(blank)], [bucket])
                self.graphs[planned.layout] = VisionGraph(self.tower, planned, hidden)
            capturer.capture([stage for graph in self.graphs.values() for stage in graph.stages])
        for bucket in self._buckets:  # The patch embedding is in no graph, and its tile depends on the bucket.
            finish(self._run([blank], [bucket]))

    def _run(self, pictures: Sequence[Picture], buckets: Sequence[BatchSize]) -> Resumable[list[Tensor]]:
        frames = [self._upload(picture.frames) for picture in pictures]
        planned = plan([_patch_segment(picture) for picture in pictures], buckets)
        if self.graphs:
            tokens = yield from self.graphs[planned.layout].replay(planned.tables, frames)
        else:
            tokens = yield from self.tower.forward(frames, planned.layout.view(self._upload(planned.tables)))
        counts = [len(picture) for picture in pictures]
        return [features.clone() for features in tokens[: sum(counts)].split_with_sizes(counts)]

    def _upload(self, array: np.ndarray) -> Tensor:
        return staged(array, self.device).to(self.device, non_blocking=True)

    def _store(self, digest: bytes, features: Tensor) -> None:
        if digest not in self._cache:  # Another prefill may have encoded it while this one was paused.
            self._cache[digest] = features
            self._cached_bytes += features.nbytes
        while self._cached_bytes > self.cache_bytes:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes


def graph_bytes(config: VisionConfig, platform: Platform) -> int:
    """Estimate what the graphs keep: the hidden state, and each one's output. The rest is in the decoder's pool."""
    tokens = sum(bucket.rows for bucket in (*SMALLER_BUCKETS, CAPACITY)) // MERGE**2
    return 4 * CAPACITY.rows * config.hidden_size + tokens * config.out_hidden_size * platform.dtype.itemsize


def _batches(pictures: Sequence[Picture]) -> Iterator[list[Picture]]:
    batch: list[Picture] = []
    used = BatchSize()
    for picture in pictures:
        size = BatchSize.of(len(picture) * MERGE**2)
        if not used.plus(size).fits(CAPACITY):
            yield batch
            batch = []
            used = BatchSize()
        batch = [*batch, picture]
        used = used.plus(size)
    if batch:
        yield batch


def _patch_segment(picture: Picture) -> Segment:
    """The tower reads a picture as one bidirectional segment. A patch's position is (0, its row, its column)."""
    rows, columns = picture.grid
    places = np.indices((1, rows * MERGE, columns * MERGE), np.int32)[:, 0].transpose(1, 2, 0)
    positions = in_token_order(torch.from_numpy(places)).numpy()
    return Segment(np.zeros(len(positions), np.int32), positions, causal=False)
