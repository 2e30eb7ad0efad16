"""Turning an image upright, and into a format and a size that a provider takes."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pi_heif import register_heif_opener
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from .faults import BadPrompt

register_heif_opener(thumbnails=False)

# The format in which each kind is sent. MPO is a phone's JPEG.
_SENT_AS = {"PNG": "PNG", "JPEG": "JPEG", "MPO": "JPEG", "GIF": "GIF", "WEBP": "WEBP"}
_CONVERTED_TO = {"HEIF": "JPEG", "AVIF": "JPEG", "TIFF": "PNG", "BMP": "PNG"}
_OPENED = [name for name in (*_SENT_AS, *_CONVERTED_TO) if name != "MPO"]
_MOST_DECODED_PIXELS = 120_000_000  # a phone's 108 megapixels pass, and take under 500 MB
_QUALITY = 90  # small print stays sharp
_QUICK, _SMALL = 1, 6  # PNG's levels of compression. The first is a sixth larger, in a third of the time.
_SHRINK = 0.75
_one_at_a_time = threading.Lock()  # so that memory holds only one image's pixels


class Header(NamedTuple):
    mime: str  # as it is sent
    size: tuple[int, int]  # when upright
    is_turned: bool


def header_of(content: bytes, label: str) -> Header:
    with _opened(content, label) as image:
        if image.format == "TIFF" and getattr(image, "is_animated", False):
            raise BadPrompt(f"{label} is a TIFF file of several pages. Save it as a PDF")
        orientation = _orientation(image)
        is_sideways = orientation >= 5 and image.format != "TIFF"  # whose size Pillow has turned already
        size = (image.height, image.width) if is_sideways else image.size
        return Header(f"image/{_sent_format(image).lower()}", size, orientation > 1)


def upright(content: bytes, label: str) -> bytes:
    """The image as `header_of` describes it. One that needs no change keeps its bytes."""
    with _opened(content, label) as image:
        if image.format in _SENT_AS and _orientation(image) == 1:
            return content
        with _one_at_a_time:
            return _saved(_pixels(image), _sent_format(image))


def as_png(content: bytes, label: str) -> bytes:
    with _opened(content, label) as image, _one_at_a_time:
        return _saved(_pixels(image), "PNG")


def shrunk(content: bytes, label: str, most_bytes: int, longest_side: int) -> tuple[str, bytes]:
    """The type and the content of the image within both limits. It loses quality before it loses pixels."""
    with _opened(content, label) as image, _one_at_a_time:
        formats = ["PNG", "JPEG"] if image.format == "PNG" else ["JPEG"]
        pixels, side = _pixels(image), min(longest_side, max(image.size))
        while True:
            pixels.thumbnail((side, side))
            for name in formats:
                if len(saved := _saved(pixels, name, _SMALL)) <= most_bytes:
                    return f"image/{name.lower()}", saved
            formats, side = ["JPEG"], int(side * _SHRINK)


@contextmanager
def _opened(content: bytes, label: str) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(content), formats=_OPENED) as image:  # which reads only the header
            yield image
    except Image.DecompressionBombError:
        raise BadPrompt(f"{label} has too many pixels") from None
    except UnidentifiedImageError:
        raise BadPrompt(
            f"{label} is not a PNG, JPEG, GIF, WebP, HEIC, AVIF, TIFF, BMP or PDF file, "
            "nor a kind of audio or video that can be sent"
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise BadPrompt(f"{label} cannot be read as an image: {error}") from None


def _sent_format(image: Image.Image) -> str:
    return (_SENT_AS | _CONVERTED_TO)[str(image.format)]


def _orientation(image: Image.Image) -> int:
    """1 is upright, as is any value that EXIF does not define."""
    try:
        # PNG's own method would decode the pixels.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError):  # viewers ignore a damaged tag too
        return 1
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def _pixels(image: Image.Image) -> Image.Image:
    if image.width * image.height > _MOST_DECODED_PIXELS:
        raise Image.DecompressionBombError
    if _orientation(image) > 1:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):  # which a plain conversion would clip to white
        return image.convert("I").point(lambda shade: shade / 256).convert("L")
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _saved(image: Image.Image, name: str, level: int = _QUICK) -> bytes:
    if name == "JPEG" and image.mode == "RGBA":
        paper = Image.new("RGB", image.size, "white")
        paper.paste(image, mask=image)
        image = paper
    image.save(saved := io.BytesIO(), name, quality=_QUALITY, compress_level=level, exif=b"")
    return saved.getvalue()
