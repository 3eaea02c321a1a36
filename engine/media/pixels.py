"""Resizing pixels, and cutting them into the vision tower's patches."""

from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from .picture import CELL, MERGE, PATCH, Pixels, Size
from .threads import for_each, thread_count

SMALLEST_STRIP_PIXELS = 2**18  # A thread costs more than it saves on fewer.


def resized(pixels: Pixels, size: Size) -> Pixels:
    """Resize with antialiased bicubic filtering in 8 bits, which is the filter that the models were trained with."""
    if pixels.shape[:2] == size:
        return pixels
    planes = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    return F.interpolate(planes, size, mode="bicubic", antialias=True)[0].permute(1, 2, 0).numpy()


class BandResizer:
    """Gives the same result as `resized`, from bands of rows. Threads share the work, and no whole copy is made.

    torch filters along the rows first, and rounds to 8 bits before it filters down the columns. So each band can be
    narrowed by itself, and then each strip of columns shortened by itself.
    """

    def __init__(self, source: Size, size: Size) -> None:
        self._size = size
        width = size[1]
        count = thread_count(min(width // CELL, source[0] * width // SMALLEST_STRIP_PIXELS))
        edges = pairwise(width * index // count for index in range(count + 1))
        self._strips = [(slice(left, right), np.empty((source[0], right - left, 4), np.uint8)) for left, right in edges]

    def add(self, top: int, band: Image.Image) -> None:
        """Take the RGB rows from `top` down. Several threads may add bands at once."""
        narrowed = resized(_padded_pixels(band), (band.height, self._size[1]))
        for columns, strip in self._strips:
            strip[top : top + band.height] = narrowed[:, columns]

    def result(self) -> Pixels:
        pixels = np.empty((*self._size, 3), np.uint8)

        def shorten(index: int) -> None:
            columns, strip = self._strips[index]
            shortened = resized(strip, (self._size[0], strip.shape[1]))
            for channel in range(3):  # numpy is several times slower if it copies three bytes at a time.
                pixels[:, columns, channel] = shortened[..., channel]

        for_each(shorten, range(len(self._strips)))
        return pixels


def _padded_pixels(image: Image.Image) -> NDArray[np.uint8]:
    """Return an RGB image as Pillow holds it: [height, width, 4], where the fourth channel means nothing.

    `np.array` would pack the pixels and copy them twice more, and let no other thread run meanwhile. `Image.paste`
    would not write to a buffer that it does not own, so this calls the method beneath it.
    """
    pixels = np.empty((image.height, image.width, 4), np.uint8)
    Image.frombuffer("RGBX", image.size, pixels).im.paste(image.im, (0, 0, *image.size))
    return pixels


def patches(frames: Tensor) -> Tensor:
    """Turn uint8 [1 or 2, height, width, 3] into fp32 [patches, 3 * 2 * PATCH * PATCH], within [-1, 1]."""
    _, height, width, _ = frames.shape
    tiles = frames.expand(2, -1, -1, -1).view(2, height // PATCH, PATCH, width // PATCH, PATCH, 3)
    by_place = tiles.permute(1, 3, 5, 0, 2, 4)  # [patch row, patch column, channel, frame, y, x]
    return (in_token_order(by_place).flatten(1).float() - 127.5) / 127.5


def in_token_order(grid: Tensor) -> Tensor:
    """Turn [patch rows, patch columns, ...] into [patches, ...], with the four patches of each token together."""
    cells: Tensor = grid.unflatten(1, (-1, MERGE)).unflatten(0, (-1, MERGE))
    return cells.transpose(1, 2).flatten(0, 3)
