"""Still images in any common format, as the RGB picture that a viewer shows."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps

from flobject_scale.errors import BadInputError
from flobject_scale.media.memory import require_room

MAX_PIXELS = 250_000_000  # phones reach 200 million
MAX_BYTES = 2**31

_PIXELS_IF_UNKNOWN = 50_000_000  # WebP allocates its canvas before it tells its size
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "HEIF", "JPEG2000")

warnings.filterwarnings("ignore", module=r"PIL\.")  # about odd metadata and large sizes, which are handled here
pillow_heif.register_heif_opener(thumbnails=False, decode_threads=1)
Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, MAX_PIXELS)


def decode_image(data: bytes, *, at_least: int | None = None) -> np.ndarray:
    """Upright RGB. With `at_least`, a large picture may come back reduced, though not below that many pixels a side."""
    with _opened(io.BytesIO(data)) as opened:
        if at_least:
            opened.draft(None, (at_least, at_least))
        opened.load()
        ImageOps.exif_transpose(opened, in_place=True)
    factor, image = max(min(opened.size) // at_least, 1) if at_least else 1, opened
    if image.mode in ("RGBA", "LA") and factor > 1:  # before the copies that transparency needs
        image, factor = image.reduce(factor), 1
    image = _as_rgb(image)
    return np.asarray(image.reduce(factor) if factor > 1 else image)


def upright_size(file: IO[bytes]) -> tuple[int, int, int]:
    """Width and height as shown, and the EXIF orientation, from the header."""
    with _opened(file) as opened:
        orientation = opened.getexif().get(ExifTags.Base.Orientation, 1)
        is_turned = orientation in (5, 6, 7, 8) and opened.format != "TIFF"  # Pillow gives a TIFF's size as shown
        width, height = opened.size[::-1] if is_turned else opened.size
    return width, height, orientation


@contextmanager
def _opened(file: IO[bytes]) -> Iterator[Image.Image]:
    """What fails inside is blamed on the image, so only Pillow's reading belongs there."""
    if not file.read(1):
        raise BadInputError("the file is empty")
    pixels = _PIXELS_IF_UNKNOWN
    try:
        with Image.open(file, formats=_FORMATS) as opened:
            if (pixels := opened.width * opened.height) > MAX_PIXELS:
                raise Image.DecompressionBombError
            if opened.format == "PNG":  # its own method decodes it all to look for a late tag, which browsers ignore
                Image.Image.getexif(opened)
                opened.info.setdefault("exif", b"")
            yield opened
    except Image.DecompressionBombError:
        raise BadInputError(f"it is over the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        require_room()
        raise BadInputError("not an image in a supported format, such as JPEG, PNG, WebP, TIFF or HEIC") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error) as error:
        require_room(pixels)
        raise BadInputError(f"the image is damaged: {error}") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.nan_to_num(np.asarray(image, np.float32)).clip(0)
        white = 65535 if image.mode.startswith("I;16") else next((w for w in (1, 255, 65535) if values.max() <= w), 0)
        image = Image.fromarray((values * (255 / (white or values.max())) + 0.5).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
