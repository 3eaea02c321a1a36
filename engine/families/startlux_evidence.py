"""The evidence in a StartLux prompt: the state's text, with each image in its place."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from ..decisions.attachments import MARK, Medium
from ..decisions.errors import RequestError
from ..decisions.request import Request
from ..media.images import Still
from ..media.picture import Picture, fitted

IMAGE_MARK = "<image>"
IMAGE_PIXELS = (65_536, 1_048_576)  # least and most, once resized
MAX_IMAGES = 8


class Exhibit:
    """Making one reads only the image's header."""

    def __init__(self, medium: Medium) -> None:
        self._still = Still(medium)
        self.picture = Picture(fitted(self._still.size, *IMAGE_PIXELS))

    def decode(self) -> None:
        """With Pillow's filter, as in StartLux's own server. The one that d3 takes rounds differently."""
        image = Image.fromarray(self._still.decode()).resize(self.picture.size[::-1], Image.Resampling.BICUBIC)
        self.picture.fill([np.array(image)], self._still.file)


@dataclass(frozen=True)
class Evidence:
    texts: list[str]  # the first follows the word "Evidence", and the last runs up to "Question"
    images: list[Exhibit]  # one between each two texts

    @classmethod
    def of(cls, request: Request) -> Self:
        media, state = request.media, request.state if request.state.strip() else ""
        if videos := media.videos or [asset for asset in media.assets if asset.is_video]:
            raise videos[0].error("this model reads images, and no video")
        if media.images:
            state = _placed(state, len(media.images), first=len(media.assets))
        parts = f":\n{state or '(none)'}\n\n".split(MARK)
        numbered = [*media.assets, *media.images]
        shown = [numbered[int(number)] for number in parts[1::2]]
        if len(shown) > MAX_IMAGES:
            raise shown[MAX_IMAGES].error(f"this model takes at most {MAX_IMAGES} images", MAX_IMAGES)
        return cls(parts[::2], list(map(Exhibit, shown)))


def _placed(state: str, count: int, first: int) -> str:
    """Each image takes the place of an IMAGE_MARK. If there are none, the images go first."""
    images = [f"{MARK}{first + index}{MARK}" for index in range(count)]
    head, *tails = state.split(IMAGE_MARK)
    if not tails:
        lines = images if count == 1 else [f"Image {number}: {image}" for number, image in enumerate(images, 1)]
        return "\n".join(lines) + (f"\n\n{state}" if state else "")
    if len(tails) != count:
        problem = f"the state has {len(tails)} {IMAGE_MARK} mark(s), and the request has {count} image(s)"
        raise RequestError(problem, ("state",))
    return head + "".join(image + tail for image, tail in zip(images, tails, strict=True))
