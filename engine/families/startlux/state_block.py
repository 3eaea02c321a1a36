"""The state as a StartLux prompt shows it, under the heading "Evidence": its text, with each image in its place."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from PIL import Image

from oneread.engine.decisions.attachments import MARK, MediaSource
from oneread.engine.decisions.errors import RequestError
from oneread.engine.decisions.request import Request
from oneread.engine.media.images import ImageReader
from oneread.engine.media.jobs import CancelCheck, DecodeJob
from oneread.engine.media.picture import Picture, fitted
from oneread.engine.prompts.builder import SystemPrefix
from oneread.engine.prompts.span import Placeholder, PromptSpan
from oneread.engine.prompts.tokenizer import PromptTokenizer

IMAGE_TOKENS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
IMAGE_MARK = "<image>"
IMAGE_PIXELS = (65_536, 1_048_576)  # the smallest and largest area after resizing
MAX_IMAGES = 8


class StateImage:
    """One image in the state. Making one reads only the file's header."""

    def __init__(self, source: MediaSource) -> None:
        self._reader = ImageReader(source)
        self.picture = Picture(fitted(self._reader.size, *IMAGE_PIXELS))

    def job(self) -> DecodeJob:
        pixels = math.prod(self._reader.size)
        # The decoded image and its upright copy are in memory together, at four bytes a pixel each.
        return DecodeJob(self._decode, [self.picture], pixels, max(self._reader.scratch_bytes, 9 * pixels))

    def _decode(self, check_cancelled: CancelCheck) -> None:
        """Resize with Pillow's filter, as StartLux's own server does. The one in `media.pixels` rounds differently.

        Pillow chooses which side to filter first from the whole image's shape, so the bands are joined before it runs.
        """
        upright = Image.new("RGB", self._reader.size[::-1], None)
        self._reader.for_each_band(lambda top, band: upright.paste(band, (0, top)), check_cancelled)
        resized = upright.resize(self.picture.size[::-1], Image.Resampling.BICUBIC)
        self.picture.fill([np.array(resized)], self._reader.file_hash())


class StateBlock:
    """The part of a prompt from the word "Evidence" to the word "Question". Making one tokenises nothing."""

    def __init__(self, request: Request, tokenizer: PromptTokenizer, image_ids: Sequence[int]) -> None:
        media = request.media
        state = request.state if request.state.strip() else ""
        videos = media.videos or [asset for asset in media.assets if asset.is_video]
        if videos:
            raise videos[0].error("this model reads images, and no video")
        if media.images:
            state = _place_images(state, len(media.images), first=len(media.assets))
        parts = f":\n{state or '(none)'}\n\n".split(MARK)
        numbered = [*media.assets, *media.images]
        shown = [numbered[int(number)] for number in parts[1::2]]
        if len(shown) > MAX_IMAGES:
            raise shown[MAX_IMAGES].error(f"this model takes at most {MAX_IMAGES} images", MAX_IMAGES)
        self._texts = parts[::2]
        self.images = list(map(StateImage, shown))  # One image lies between each two texts.
        self._tokenizer = tokenizer
        self._image_ids = image_ids

    @property
    def text(self) -> str:
        """The block as text, with one run of image tokens for each image. Thought seeds are derived from it."""
        return "".join(IMAGE_TOKENS).join(self._texts)

    def after(self, opening: SystemPrefix) -> PromptSpan:
        """Return the block's tokens, with `opening` before them."""
        return opening.state(*self._parts)

    @cached_property
    def _parts(self) -> tuple[list[int], list[list[int] | Placeholder]]:
        start, pad, end = self._image_ids
        first, *others = self._texts
        rest: list[list[int] | Placeholder] = []
        for image, text in zip(self.images, self._tokenizer.texts(others), strict=True):
            rest += [[start], Placeholder(image.picture, pad), [end], text]
        return self._tokenizer.split(first, "", after="Evidence")[0], rest


def _place_images(state: str, count: int, first: int) -> str:
    """Put each image in the place of an IMAGE_MARK. If the state has no such mark, the images go first.

    The images are numbered from `first`.
    """
    images = [f"{MARK}{first + index}{MARK}" for index in range(count)]
    head, *tails = state.split(IMAGE_MARK)
    if not tails:
        lines = images if count == 1 else [f"Image {number}: {image}" for number, image in enumerate(images, 1)]
        return "\n".join(lines) + (f"\n\n{state}" if state else "")
    if len(tails) != count:
        problem = f"the state has {len(tails)} {IMAGE_MARK} mark(s), and the request has {count} image(s)"
        raise RequestError(problem, ("state",))
    return head + "".join(image + tail for image, tail in zip(images, tails, strict=True))
