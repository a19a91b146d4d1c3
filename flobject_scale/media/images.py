"""Decoding users' images and masks. All are opened by `_opened`, and so share its formats, limits and errors."""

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
    """Return the upright RGB picture that a viewer shows. It may be reduced, down to `at_least` pixels a side."""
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


def decode_binary_mask(data: bytes) -> np.ndarray:
    """Return where a mask is neither zero nor transparent."""
    mask = _loaded_mask(data)
    if len(mask.getbands()) == 1:
        return _values(mask) > 0
    values = np.asarray(mask.convert("RGBA"))
    return values[..., :3].any(axis=2) & (values[..., 3] > 0)


def decode_class_mask(data: bytes) -> np.ndarray:
    """Return a mask's class ids, which are its grey levels or palette indices."""
    mask = _loaded_mask(data)
    if mask.format == "JPEG":
        raise BadInputError("it is a JPEG, whose compression changes the ids; save masks as PNG")
    if len(mask.getbands()) == 1:
        return _values(mask)
    values = np.asarray(mask.convert("RGBA"))
    if np.ptp(values[..., :3], axis=2).any():
        raise BadInputError("it is in colour; save class masks as grey or palette PNG")
    return values[..., 0] * (values[..., 3] > 0)


def decode_grey_mask(data: bytes) -> np.ndarray:
    """Return a mask's grey levels or palette indices. Colours count by their luma, and a set bit as 255."""
    mask = _loaded_mask(data)
    return np.asarray(mask if mask.mode in ("P", "L", "I;16") else mask.convert("L"))


def upright_size(file: IO[bytes]) -> tuple[int, int, int]:
    """Read the width and height as shown, and the EXIF orientation, from an image's header."""
    with _opened(file) as opened:
        orientation = opened.getexif().get(ExifTags.Base.Orientation, 1)
        is_turned = orientation in (5, 6, 7, 8) and opened.format != "TIFF"  # Pillow gives a TIFF's size as shown
        width, height = opened.size[::-1] if is_turned else opened.size
    return width, height, orientation


@contextmanager
def _opened(file: IO[bytes]) -> Iterator[Image.Image]:
    """Open an image within the limits. Errors in the block are blamed on the image, so only reading belongs there."""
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


def _loaded_mask(data: bytes) -> Image.Image:
    try:
        with _opened(io.BytesIO(data)) as mask:
            mask.load()
    except BadInputError as error:
        raise BadInputError(f"the mask cannot be read: {error}") from None
    return mask


def _values(mask: Image.Image) -> np.ndarray:
    return np.asarray(mask).astype(np.int32 if mask.mode.startswith("I") else np.uint8)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.nan_to_num(np.asarray(image, np.float32)).clip(0)
        white = 65535 if image.mode.startswith("I;16") else next((w for w in (1, 255, 65535) if values.max() <= w), 0)
        image = Image.fromarray((values * (255 / (white or values.max())) + 0.5).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
