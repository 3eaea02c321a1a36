"""Which video container some bytes are, and whether they are all there.

Left to itself, FFmpeg would also take a playlist that points at files and URLs, and would play a cut-off file as a
shorter one.
"""

from ..decisions.attachments import Medium

EBML, SEGMENT = bytes.fromhex("1a45dfa3"), bytes.fromhex("18538067")
FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
MOST_BOXES = 100_000


def demuxer(data: bytes, medium: Medium) -> str:
    if data.startswith(EBML):
        name, declared = "matroska", _matroska_length(data)
    elif data[4:8] in FIRST_BOXES:
        name, declared = "mov", _mp4_length(data)
    else:
        raise medium.error("this is not an MP4, QuickTime, WebM or Matroska video")
    if declared > len(data):
        raise medium.error(f"the video is cut off: it has {len(data)} bytes, and its header promises {declared}")
    return name


def _mp4_length(data: bytes) -> int:
    """The end of the last box that holds media. Phones append trailers that are not boxes."""
    start = end = 0
    for _ in range(MOST_BOXES):
        size, kind = int.from_bytes(data[start : start + 4]), data[start + 4 : start + 8]
        if size == 1:
            size = int.from_bytes(data[start + 8 : start + 16])
        if size < 8:
            break
        start += size
        if kind in (b"moov", b"moof", b"mdat"):
            end = start
    return end


def _matroska_length(data: bytes) -> int:
    """The end of the segment, or 0 for a live recording, which declares none."""
    header_size, start = _element_size(data, len(EBML))
    segment = start + (header_size or 0)
    size, start = _element_size(data, segment + len(SEGMENT))
    return start + size if size is not None and data.startswith(SEGMENT, segment) else 0


def _element_size(data: bytes, at: int) -> tuple[int | None, int]:
    """The size stored at `at`, and where it ends. Leading zero bits give its width, and all ones mean unknown."""
    width = 9 - int.from_bytes(data[at : at + 1]).bit_length()
    unknown = 2 ** (7 * width) - 1
    size = int.from_bytes(data[at : at + width]) & unknown
    return None if size == unknown else size, at + width
