"""Reading an image's type and size from its first bytes, for the members of an image block."""

import struct
from typing import NamedTuple

# The JPEG markers that begin a frame. The three others in that range hold tables.
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_EXIF = 0xE1
_ORIENTATION_TAG = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)


class ImageInfo(NamedTuple):
    """What an image block says of its image. The size is in pixels, as the image is shown."""

    media_type: str
    width: int
    height: int


def inspect_image(data: bytes) -> ImageInfo | None:
    """Describe a PNG, JPEG, WebP or GIF image. None for anything else, or if the data ends before it tells its size."""
    try:
        if data.startswith(b"\x89PNG\r\n\x1a\n") and data[12:16] == b"IHDR":
            info = ImageInfo("image/png", *struct.unpack_from(">II", data, 16))
        elif data.startswith((b"GIF87a", b"GIF89a")):
            info = ImageInfo("image/gif", *struct.unpack_from("<HH", data, 6))
        elif data.startswith(b"RIFF") and data[8:12] == b"WEBP":
            info = ImageInfo("image/webp", *_webp_size(data))
        elif data.startswith(b"\xff\xd8"):
            info = ImageInfo("image/jpeg", *_jpeg_size(data))
        else:
            return None
    except struct.error:
        return None
    return info if info.width and info.height else None


def _webp_size(data: bytes) -> tuple[int, int]:
    match data[12:16]:
        case b"VP8 ":
            width, height = struct.unpack_from("<HH", data, 26)
            return width & 0x3FFF, height & 0x3FFF
        case b"VP8L":
            (bits,) = struct.unpack_from("<I", data, 21)
            return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        case b"VP8X":
            width, height = struct.unpack_from("3s3s", data, 24)
            return int.from_bytes(width, "little") + 1, int.from_bytes(height, "little") + 1
    return 0, 0


def _jpeg_size(data: bytes) -> tuple[int, int]:
    offset, is_turned = 2, False
    while True:
        lead, marker, length = struct.unpack_from(">BBH", data, offset)
        if lead != 0xFF:
            return 0, 0
        if marker in _JPEG_FRAMES:
            height, width = struct.unpack_from(">HH", data, offset + 5)
            return (height, width) if is_turned else (width, height)
        if marker == _JPEG_EXIF and data[offset + 4 : offset + 10] == b"Exif\0\0":
            is_turned = _orientation(data[offset + 10 : offset + 2 + length]) in _QUARTER_TURNS
        offset += 1 if marker == 0xFF else 2 + length  # A marker may be padded with more FF bytes.


def _orientation(exif: bytes) -> int | None:
    """How the camera was held, from the first directory of an Exif segment."""
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(f"{order}I", exif, 4)
        (count,) = struct.unpack_from(f"{order}H", exif, directory)
        for number in range(count):
            tag, value = struct.unpack_from(f"{order}H6xH", exif, directory + 2 + 12 * number)
            if tag == _ORIENTATION_TAG:
                return int(value)
    except struct.error:
        pass  # The image itself may be sound.
    return None
