"""Reading still images as a viewer shows them: upright, in 8-bit RGB, with transparency on white."""

import hashlib
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, UnidentifiedImageError

from oneread.engine.decisions.attachments import MediaSource
from oneread.engine.decisions.errors import RequestError

from . import image_formats
from .jobs import CancelCheck
from .picture import MAX_ASPECT_RATIO, Pixels, Size
from .scratch import WEBP_BYTES, scratch_bytes
from .sources import read_bytes
from .threads import for_each

MAX_IMAGE_PIXELS = 64_000_000
MAX_SCRATCH_BYTES = WEBP_BYTES * MAX_IMAGE_PIXELS  # This is just within what the media workers share.
BAND_PIXELS = 2**18  # An image is converted in bands of this many pixels, which fit in a core's cache.

# These operations make the stored image upright, for EXIF orientations 2 to 8. From 5 on, width and height swap.
UPRIGHTING = (
    Image.Transpose.FLIP_LEFT_RIGHT,
    Image.Transpose.ROTATE_180,
    Image.Transpose.FLIP_TOP_BOTTOM,
    Image.Transpose.TRANSPOSE,
    Image.Transpose.ROTATE_270,
    Image.Transpose.TRANSVERSE,
    Image.Transpose.ROTATE_90,
)


class ImageReader:
    """One image. Making a reader checks the file's header, and decodes no pixels."""

    def __init__(self, source: MediaSource) -> None:
        self.source = source
        value = source.value
        self._content = value if isinstance(value, Image.Image | np.ndarray) else read_bytes(source)
        self.file = self._content if isinstance(self._content, bytes) else None
        with self._refusing():
            image = self._open()
            # Pillow gives a TIFF's upright size, and turns it as it loads.
            self._orientation = 1 if image.format == "TIFF" else _orientation(image)
            self.size = _turned_size(image, self._orientation)
            check_size(self.size, MAX_IMAGE_PIXELS, source)
            self.scratch_bytes = scratch_bytes(image, self.file, source)
            self.check_scratch(MAX_SCRATCH_BYTES)
            # A caller who opens a GIF or a TIFF with Pillow has chosen its frame.
            if self.file or image.format in ("PNG", "WEBP"):
                image_formats.check_is_one_picture(image, source)

    def check_scratch(self, limit: int) -> None:
        if self.scratch_bytes > limit:
            problem = f"decoding it would take {self.scratch_bytes} bytes of memory, over the limit of {limit}"
            raise self.source.error(f"{problem}; send it smaller, or as a JPEG or PNG", limit)

    def file_hash(self) -> bytes | None:
        """Return None if the image did not come as a file."""
        return self.file and hashlib.sha256(self.file).digest()

    def decode(self) -> Pixels:
        image = self._loaded()
        with self._refusing():
            return np.array(self._upright(_rgb_converter(image)(image)))

    def for_each_band(self, use: Callable[[int, Image.Image], None], check_cancelled: CancelCheck) -> None:
        """Give `use` the rows of `decode()`, as RGB bands with the number of their top row.

        It is called from several threads, in any order. No further copy of the whole image is made.
        """
        height, width = self.size
        rows = max(1, BAND_PIXELS // width)
        image = self._loaded()
        with self._refusing():
            in_rgb = _rgb_converter(image)

        def convert(top: int) -> None:
            check_cancelled()
            with self._refusing():
                stored = image if rows >= height else image.crop(self._stored_box(top, min(height, top + rows)))
                band = self._upright(in_rgb(stored))
            use(top, band)

        for_each(convert, range(0, height, rows))

    def _stored_box(self, top: int, bottom: int) -> tuple[int, int, int, int]:
        """Return where these rows of the upright image lie in the stored one, as (left, top, right, bottom)."""
        height, width = self.size
        if self._orientation in (3, 4, 7, 8):
            top, bottom = height - bottom, height - top
        return (top, 0, bottom, width) if self._orientation >= 5 else (0, top, width, bottom)

    def _upright(self, image: Image.Image) -> Image.Image:
        return image.transpose(UPRIGHTING[self._orientation - 2]) if self._orientation > 1 else image

    def _loaded(self) -> Image.Image:
        with self._refusing():
            image = self._open()
            image.load()
        if _turned_size(image, self._orientation) != self.size:
            raise self.source.error("the image is damaged: it is not of the size that its header gives")
        return image

    def _open(self) -> Image.Image:
        content = self._content
        if isinstance(content, bytes):
            return image_formats.open_file(content, self.source)
        if isinstance(content, Image.Image):
            return content
        if content.dtype != np.uint8 or content.ndim < 2 or content.shape[2:] not in ((), (3,), (4,)):
            found = f"{content.dtype} {list(content.shape)}"
            raise self.source.error(f"an image array must be uint8 [height, width, 3], not {found}")
        return Image.fromarray(content)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        """Turn any error of Pillow's inside the block into a `RequestError`."""
        try:
            yield
        except (RequestError, MemoryError):
            raise
        except UnidentifiedImageError as error:
            raise self.source.error(f"this is not a {image_formats.NAMES} image, or its header is cut off") from error
        except Image.DecompressionBombError as error:
            raise self.source.error(f"it is over the limit of {MAX_IMAGE_PIXELS} pixels", MAX_IMAGE_PIXELS) from error
        except Exception as error:  # Pillow's decoders raise errors of many types.
            if isinstance(self._content, Image.Image) and _was_closed(self._content, error):
                raise self.source.error("the PIL image or its file is closed; send it while it is open") from error
            raise self.source.error(f"the image is damaged or cut off ({error})") from error


def check_size(size: Size, max_pixels: int, source: MediaSource) -> None:
    height, width = size
    if not 0 < height * width <= max_pixels:
        raise source.error(f"it is {width} x {height}, and the limit is 1 to {max_pixels} pixels", max_pixels)
    if max(size) > MAX_ASPECT_RATIO * min(size):
        problem = f"it is {width} x {height}, and one side may be at most {MAX_ASPECT_RATIO} times the other"
        raise source.error(problem, MAX_ASPECT_RATIO)


def _was_closed(image: Image.Image, error: Exception) -> bool:
    """A `with` block takes the file from an image that is not yet loaded, and Pillow's error does not say so."""
    has_lost_file = isinstance(image, ImageFile.ImageFile) and bool(image.tile) and image.fp is None
    return has_lost_file or (isinstance(error, ValueError) and "closed" in str(error))


def _turned_size(image: Image.Image, orientation: int) -> Size:
    return image.size if orientation >= 5 else (image.height, image.width)


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # Viewers ignore EXIF that they cannot parse.
        # The base method reads the header alone. PNG's own would decode the whole image first.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        return int(orientation) if orientation in range(1, 9) else 1
    return 1


def _rgb_converter(image: Image.Image) -> Callable[[Image.Image], Image.Image]:
    """Return the function that converts any part of this image. A colour transform is slow to build."""
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # Viewers ignore a profile that they cannot use.
            return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB").apply
    return _in_rgb


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # This is 16-bit grey, which Pillow's conversion would clip.
        levels = np.asarray(image)
        grey = np.where(levels == image.info.get("transparency", -1), 255, levels.clip(0, 65535) >> 8)
        return Image.fromarray(grey.astype(np.uint8)).convert("RGB")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
