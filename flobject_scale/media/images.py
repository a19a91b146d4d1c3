"""Decoding users' images and masks. All are opened by `_opened`, and so share its formats, limits and errors."""

import io
import re
import struct
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice
from typing import IO, NamedTuple

import cv2
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile, ImageOps, ImageSequence

from flobject_scale.errors import BadInputError
from flobject_scale.media import jpeg
from flobject_scale.media.memory import require_room
from flobject_scale.media.viewing import HEADER_BYTES, as_viewed, in_eight_bits

MAX_PIXELS = 250_000_000  # phones reach 200 million
MAX_BYTES = 2**31

_PIXELS_IF_UNKNOWN = 50_000_000  # WebP allocates its canvas before it tells its size
_VOC_BORDER = 0xE0E0C0  # the colour of the void around objects
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "HEIF", "JPEG2000")
_ANIMATED = ("PNG", "WEBP", "GIF", "AVIF")  # further pictures in the others are pages, previews or other eyes
# Browsers show a frame of an animation for 0.1 s if its duration is 0.01 s or less.
_LEAST_SECONDS = 0.01
_SECONDS_IF_NONE = 0.1
_VOID = 255  # the class of unlabelled pixels
_FEW_LEVELS = 64  # of 256

warnings.filterwarnings("ignore", module=r"PIL\.")  # about odd metadata and large sizes, which are handled here
pillow_heif.register_heif_opener(thumbnails=False, decode_threads=1)
Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, MAX_PIXELS)


class Header(NamedTuple):
    format: str
    width: int
    height: int
    is_animated: bool


def header_of(file: IO[bytes]) -> Header | None:
    """Return what an image says of itself, or None if the file is no image, or its header is bad."""
    file.seek(0)
    with suppress(BadInputError), _opened(file) as opened:
        is_animated = opened.format in _ANIMATED and getattr(opened, "is_animated", False)
        return Header(opened.format or "", *opened.size, is_animated)
    return None


def extras_of(file: IO[bytes]) -> tuple[frozenset[str], frozenset[str]]:
    """Return two sets of phrases: what an image holds beside its picture, and what it has beyond 8-bit RGB.

    They are the `contents` and `formats` of a comparison's `Extras`.
    """
    file.seek(0)
    with _opened(file) as opened:
        exif = opened.getexif()
        details = exif.get_ifd(ExifTags.IFD.Exif)
        taken = details.get(ExifTags.Base.DateTimeOriginal)
        contents = {
            f"the time of capture {taken}": taken,
            "the place of capture": ExifTags.GPS.GPSLatitude in exif.get_ifd(ExifTags.IFD.GPSInfo),
        }
        formats = {
            "deep colour": opened.mode.startswith(("I", "F")) or _is_deep_colour(opened),
            "transparency": opened.has_transparency_data,
        }
        if opened.format == "TIFF" and getattr(opened, "n_frames", 1) > 1:
            # Only first pages are compared. The checksum makes this phrase one that no different file has.
            file.seek(0)
            contents[f"the other's further pages ({zlib.crc32(file.read()):08x})"] = True
    return _keys_where_true(contents), _keys_where_true(formats)


def _keys_where_true(flags: Mapping[str, object]) -> frozenset[str]:
    return frozenset(key for key, flag in flags.items() if flag)


def decode_image(data: bytes, *, at_least: int | None = None) -> np.ndarray:
    """Return the upright RGB picture that a viewer shows.

    With `at_least`, it may be reduced, as long as each side keeps that many pixels. A JPEG that lacks only its end
    marker is accepted.
    """
    try:
        image = _loaded(data, at_least)
    except BadInputError:
        mended = _with_end_marker(data)
        if not mended:
            raise
        image = _loaded(mended, at_least)
    factor = max(min(image.size) // at_least, 1) if at_least else 1
    return as_viewed(image, data[:HEADER_BYTES], factor)


def animation_frames(file: IO[bytes]) -> Iterator[tuple[Callable[[], np.ndarray], float]]:
    """Yield, for each frame of an animation, a function that returns its RGB picture, and its duration in seconds.

    Call the function before going on to the next frame.
    """
    file.seek(0)
    header = file.read(HEADER_BYTES)
    file.seek(0)
    with _opened(file) as opened:
        has_poster = opened.info.get("default_image", False)  # for viewers that cannot animate
        for frame in islice(ImageSequence.Iterator(opened), has_poster, None):
            frame.load()
            seconds = frame.info.get("duration", 0) / 1000
            yield (
                lambda: as_viewed(ImageOps.exif_transpose(opened), header),
                seconds if seconds > _LEAST_SECONDS else _SECONDS_IF_NONE,
            )


def decode_binary_mask(data: bytes) -> np.ndarray:
    """Return where a mask is neither zero nor transparent."""
    mask = _loaded_mask(data)
    if len(mask.getbands()) == 1:
        return _values(mask) > 0
    values = np.asarray(mask.convert("RGBA"))
    return values[..., :3].any(axis=2) & (values[..., 3] > 0)


def decode_class_mask(data: bytes, colours: Mapping[int, int] = {}) -> np.ndarray:
    """Return a mask's class ids, as (height, width).

    `colours` maps 0xRRGGBB to an id, and is used for a palette or RGB mask if it has all of the mask's colours. Black
    and Pascal VOC's border colour need no entry, and mean unlabelled. Otherwise the ids are the mask's grey levels or
    palette indices, and an RGB mask that is not grey is refused.
    """
    mask = _loaded_mask(data)
    if mask.format == "JPEG":
        raise BadInputError("it is a JPEG, whose compression changes the ids; save masks as PNG")
    if mask.mode == "1":
        return np.asarray(mask.convert("L"))
    if len(mask.getbands()) == 1 and not (colours and mask.mode == "P"):
        return _values(mask)
    packed = _packed_colours(mask)
    used = np.unique(packed)
    ids = {0: _VOID, _VOC_BORDER: _VOID, **colours}
    unknown = [colour for colour in used.tolist() if colour not in ids]
    if colours and not unknown:
        return np.array([ids[colour] for colour in used.tolist()])[np.searchsorted(used, packed)]
    if mask.mode == "P":
        return _values(mask)
    is_grey = (used == (used & 255) * 0x010101).all()
    if is_grey:
        return packed & 255
    red, green, blue = (unknown[0] if unknown else _VOC_BORDER).to_bytes(3)
    cure = "which the class list lacks" if colours else "so it needs --classes with each class's colour"
    raise BadInputError(f"it has the colour {red},{green},{blue}, {cure}")


def _packed_colours(mask: Image.Image) -> np.ndarray:
    """Return each pixel's colour as 0xRRGGBB. A transparent pixel counts as black."""
    channels = np.asarray(mask.convert("RGBA"))
    return (channels[..., :3] @ np.array([1 << 16, 1 << 8, 1], np.int32)) * (channels[..., 3] > 0)


def decode_grey_mask(data: bytes) -> np.ndarray:
    """Return a mask's grey levels or palette indices. Colours count by their luma, and a set bit as 255."""
    mask = _loaded_mask(data)
    return np.asarray(mask if mask.mode in ("P", "L", "I;16") else mask.convert("L"))


def is_indexed(data: bytes) -> bool:
    """Tell whether an image's pixels are indices into a palette."""
    with _opened(io.BytesIO(data)) as opened:
        return opened.mode == "P"


def remade_mask(data: bytes, change: Callable[[np.ndarray], np.ndarray]) -> bytes:
    """Apply a function to a mask's array of values or colours, and return a PNG with the same mode and palette."""
    mask = _loaded_mask(data)
    if mask.mode == "F" or (mask.mode == "I" and (np.asarray(mask) >> 16).any()):
        raise BadInputError("a mask's values must be whole numbers from 0 to 65,535")
    if mask.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
        mask = mask.convert("I;16" if mask.mode.startswith("I") else "RGB")
    changed = Image.fromarray(change(np.asarray(mask)))
    if mask.mode == "P":
        changed.putpalette(mask.getpalette() or [])
    sink = io.BytesIO()
    changed.save(sink, "PNG", compress_level=3)
    return sink.getvalue()


def encode_indexed_mask(mask: np.ndarray) -> bytes:
    """Encode a uint8 mask as a PNG with the palette of Pascal VOC and DAVIS."""
    image = Image.fromarray(mask)
    image.putpalette(_voc_palette())
    sink = io.BytesIO()
    image.save(sink, "PNG", compress_level=3)
    return sink.getvalue()


@cache
def _voc_palette() -> bytes:
    """Return 256 RGB colours. An index's bits, from the lowest, go in turn to the highest of red, green and blue."""
    bits = np.arange(256)[:, None] >> np.arange(9) & 1
    return ([128, 64, 32] @ bits.reshape(256, 3, 3)).astype(np.uint8).tobytes()


def upright_size(file: IO[bytes]) -> tuple[int, int, int]:
    """Read the width and height as shown, and the EXIF orientation, from an image's header."""
    with _opened(file) as opened:
        orientation = opened.getexif().get(ExifTags.Base.Orientation, 1)
        # Orientations 5 to 8 swap the sides. Pillow has already done that for a TIFF.
        is_turned = orientation in (5, 6, 7, 8) and opened.format != "TIFF"
        width, height = opened.size[::-1] if is_turned else opened.size
    return width, height, orientation


@contextmanager
def _opened(file: IO[bytes]) -> Iterator[ImageFile.ImageFile]:
    """Open an image within the limits. Errors in the block are blamed on the image, so only reading belongs there."""
    if not file.read(1):
        raise BadInputError("the file is empty")
    pixels = _PIXELS_IF_UNKNOWN
    try:
        with Image.open(file, formats=_FORMATS) as opened:
            pixels = opened.width * opened.height
            if pixels > MAX_PIXELS:
                raise Image.DecompressionBombError
            if opened.format == "PNG":
                # A PNG's own `getexif` decodes the whole file, to look for EXIF after the pixels. Browsers ignore
                # that, so the base class's method reads what the header has, and an empty entry stops the search.
                Image.Image.getexif(opened)
                opened.info.setdefault("exif", b"")
            yield opened
    except Image.DecompressionBombError:
        raise BadInputError(f"it is over the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        require_room()  # raises if a lack of memory may be the true cause
        raise BadInputError("not an image in a supported format, such as JPEG, PNG, WebP, TIFF or HEIC") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error) as error:
        require_room(pixels)
        raise BadInputError(f"the image is damaged: {error}") from None


def _loaded_mask(data: bytes) -> Image.Image:
    """Decode a mask as it is stored, with no conversion of its values and no rotation."""
    try:
        with _opened(io.BytesIO(data)) as mask:
            mask.load()
    except BadInputError as error:
        raise BadInputError(f"the mask cannot be read: {error}") from None
    return mask


def _values(mask: Image.Image) -> np.ndarray:
    """Return the pixels of a mask that has one channel, as integers."""
    return np.asarray(mask).astype(np.int32 if mask.mode.startswith("I") else np.uint8)


def _loaded(data: bytes, at_least: int | None = None) -> Image.Image:
    """Decode an image, and turn it upright. A JPEG may be decoded smaller, down to `at_least` pixels a side."""
    with _opened(io.BytesIO(data)) as opened:
        if at_least:
            opened.draft(None, (at_least, at_least))
        is_deep_colour = _is_deep_colour(opened)
        opened.load()
        ImageOps.exif_transpose(opened, in_place=True)
    # Pillow keeps only the high byte of 16-bit colour. If that holds little contrast, OpenCV decodes all 16 bits.
    if is_deep_colour and _range_of_levels(opened) < _FEW_LEVELS:
        values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
        return opened if values is None else Image.fromarray(in_eight_bits(values))
    return opened


def _range_of_levels(image: Image.Image) -> float:
    """Return the range of a colour image's values, from a sample of its pixels, and without the outliers."""
    return float(np.ptp(np.quantile(np.asarray(image)[::3, ::3, :3], (0.001, 0.999))))


def _is_deep_colour(opened: ImageFile.ImageFile) -> bool:
    """Tell whether a colour image has 16 bits a channel. Pillow shows that only in its tiles, before loading."""
    return any(re.search("RGBA?;16|'RGB', 65535", str(tile.args)) for tile in opened.tile)


def _with_end_marker(data: bytes) -> bytes | None:
    """Add the end marker to a JPEG that lacks only that. Return None for any other file, such as a truncated one.

    The pixels are all there if they come out the same with and without junk before the marker.
    """
    end = jpeg.end_of_scans(data.rstrip(b"\0"))
    if not end:
        return None
    end_marker = b"\xff\xd9"
    mended = data[:end] + end_marker
    with_junk = data[:end] + bytes(range(1, 255)) * 4 + end_marker
    with suppress(BadInputError):
        if _loaded(mended).tobytes() == _loaded(with_junk).tobytes():
            return mended
    return None


def resized_by_pillow(picture: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize with Pillow's bicubic filter, which `transformers` uses. It is antialiased, and OpenCV's is not."""
    return np.asarray(Image.fromarray(picture).resize((width, height), Image.Resampling.BICUBIC))
