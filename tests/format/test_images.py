"""Reading an image's type and size, against images that Pillow encodes."""

import io

import pytest
from PIL import Image

from turnlog.format.images import inspect_image


def encoded(kind, mode="RGB", **options):
    file = io.BytesIO()
    Image.new(mode, (301, 17)).save(file, kind, **options)
    return file.getvalue()


IMAGES = [
    ("png", encoded("PNG")),
    ("gif", encoded("GIF")),
    ("jpeg", encoded("JPEG")),
    ("jpeg", encoded("JPEG", progressive=True, comment=b"\xff\xc0" * 50)),
    ("webp", encoded("WEBP")),
    ("webp", encoded("WEBP", lossless=True)),
    ("webp", encoded("WEBP", "RGBA")),
]


@pytest.mark.parametrize(("kind", "data"), IMAGES, ids=[kind for kind, _ in IMAGES])
def test_an_image_gives_its_type_and_size_and_a_part_of_it_gives_no_other(kind, data):
    assert inspect_image(data) == (f"image/{kind}", 301, 17)
    assert {inspect_image(data[:size]) for size in range(len(data))} <= {None, (f"image/{kind}", 301, 17)}


@pytest.mark.parametrize(("orientation", "size"), [(1, (301, 17)), (3, (301, 17)), (6, (17, 301))])
def test_a_photo_has_the_size_that_it_is_shown_in(orientation, size):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert inspect_image(encoded("JPEG", exif=exif))[1:] == size


@pytest.mark.parametrize("data", [b"", b"%PDF-1.7", b"\xff\xd8 oops", b"RIFF\0\0\0\0WEBPwhat", encoded("BMP")[:99]])
def test_anything_else_is_no_image(data):
    assert inspect_image(data) is None
