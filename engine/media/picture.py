"""Pictures and their sizes. A picture is what the vision tower encodes at once: an image, or two frames of a video."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PATCH = 16  # pixels along a side of one patch
MERGE = 2  # patches along a side of one token
CELL = PATCH * MERGE  # pixels along a side of one token

IMAGE_PIXELS = (65_536, 1_638_400)  # the smallest and largest area after resizing
MIN_CLIP_PIXELS = 4096  # for all the sampled frames together
MAX_FRAME_PIXELS = 200_704
MAX_PATCHES = IMAGE_PIXELS[1] // PATCH**2
MAX_ASPECT_RATIO = 200
# A strip is an image that is at least STRIP_RATIO times as long as it is thick, and thinner than STRIP_SIDE pixels.
STRIP_RATIO = 4
STRIP_SIDE = 8 * CELL

Pixels = NDArray[np.uint8]  # [..., height, width, 3], RGB
Size = tuple[int, int]  # height, width


class PixelLimits(NamedTuple):
    """The areas that a family resizes its media to. No picture is larger than the vision tower's `MAX_PATCHES`."""

    image: tuple[int, int] = IMAGE_PIXELS
    clip: tuple[int, float] = (MIN_CLIP_PIXELS, math.inf)  # for all the sampled frames together
    frame: int = MAX_FRAME_PIXELS


DEFAULT_LIMITS = PixelLimits()


@dataclass(eq=False)
class Picture:
    """A picture's size comes from its file's header. Its pixels are decoded only once the request is known to fit."""

    size: Size
    cache_salt: bytes = b""
    frames: Pixels = field(init=False, repr=False)  # [1 or 2, height, width, 3]
    digest: bytes = field(init=False, repr=False)  # its key in the vision cache and the prefix cache

    @property
    def grid(self) -> Size:
        """The picture's rows and columns of tokens."""
        return self.size[0] // CELL, self.size[1] // CELL

    def __len__(self) -> int:
        return math.prod(self.grid)

    def fill(self, frames: Sequence[Pixels] | Pixels, file_hash: bytes | None = None) -> None:
        """Store the decoded frames. Pass the hash of a file that alone decides them, since that is quicker to make."""
        self.frames = np.ascontiguousarray(frames[0][None] if len(frames) == 1 else frames)
        content = hashlib.sha256(repr((self.frames.shape, file_hash is None, self.cache_salt)).encode())
        content.update(self.frames.data if file_hash is None else file_hash)
        self.digest = content.digest()

    def drop_pixels(self) -> None:
        self.frames = np.empty((0, *self.size, 3), np.uint8)


def image_size(source: Size, limits: PixelLimits = DEFAULT_LIMITS) -> Size:
    smallest, largest = limits.image
    return fitted(source, smallest, min(largest, IMAGE_PIXELS[1]))


def strip_sizes(source: Size, limits: PixelLimits = DEFAULT_LIMITS) -> tuple[Size, Size]:
    """Return the resized image's size, and the picture's size once a strip is padded below or on the right."""
    size = image_size(source, limits)
    if max(source) < STRIP_RATIO * min(source) or min(size) >= STRIP_SIDE:
        return size, size
    shrink = min(1, IMAGE_PIXELS[1] / STRIP_SIDE / max(size))
    height, width = (round(side * shrink) for side in size)
    return (height, width), (max(height, STRIP_SIDE), max(width, STRIP_SIDE))


def frame_size(source: Size, frames: int, limits: PixelLimits = DEFAULT_LIMITS) -> Size:
    """Return the size to which each of a video's sampled `frames` is resized."""
    height, width = source
    if min(source) < CELL:
        scale = CELL / min(source)
        height = int(height * scale)
        width = int(width * scale)
    smallest, largest = limits.clip
    return fitted((height, width), smallest / frames, min(largest / frames, limits.frame))


def fitted(source: Size, min_pixels: float, max_pixels: float) -> Size:
    """Return a size of whole cells, in about the source's proportions, with an area between the bounds."""
    height, width = (CELL * round(side / CELL) for side in source)
    if height * width > max_pixels:
        shrink = math.sqrt(math.prod(source) / max_pixels)
        height, width = (CELL * max(1, math.floor(side / shrink / CELL)) for side in source)
    elif height * width < min_pixels:
        stretch = math.sqrt(min_pixels / math.prod(source))
        height, width = (CELL * math.ceil(side * stretch / CELL) for side in source)
    return height, width
