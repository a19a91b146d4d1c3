"""From a decoded image, of any depth and colour space, to the 8-bit sRGB that a viewer shows."""

import io
import re
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from flobject_scale.media.colour import HDR, TO_BT709, gamut_mapped, tone_mapped

HEADER_BYTES = 2**16

_WHITES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)  # of floats, and of 8 to 16 bits
_LEAST_SPREAD = 1 / 8  # of white; a thermal or medical picture that spans less has its contrast raised
_NOISE_LEVELS = 16  # a picture that spans no more shows only noise
_SAMPLES = 100_000
# Pillow gives neither a HEIF box nor a PNG chunk that holds the primaries and the transfer function.
_CODE_POINTS = re.compile(rb"\0\0\0\x13colrnclx\0(.)\0(.)|\0\0\0\x04cICP(.)(.)", re.DOTALL)


def as_viewed(image: Image.Image, header: bytes, factor: int = 1) -> np.ndarray:
    """Return an image as 8-bit sRGB over a white ground, `factor` times smaller. `header` starts its file."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        image = Image.fromarray(in_eight_bits(np.asarray(image)))
    if image.mode not in ("L", "RGB", "RGBA", "CMYK") or "transparency" in image.info:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    if factor > 1:
        image = image.reduce(factor)
    if image.mode == "RGBA":
        colours = Image.fromarray(_in_srgb(image.convert("RGB"), profile, header))
        white = Image.new("RGB", image.size, "white")
        return np.asarray(Image.composite(colours, white, image.getchannel("A")))
    return _in_srgb(image, profile, header)


def in_eight_bits(values: np.ndarray) -> np.ndarray:
    """Scale 16-bit or float pixels to uint8.

    Sensors put 10 to 14 bits into 16, so white is the top of the smallest usual range that holds the values. A picture
    that spans only a small part of that, such as a thermal one, is stretched from its darkest to its brightest.
    """
    values = np.nan_to_num(values.astype(np.float32), copy=False)
    low, high = np.quantile(values.ravel()[:: values.size // _SAMPLES + 1], (0.001, 0.999))  # hot pixels aside
    black = 0
    white = next((level for level in _WHITES if high <= level), high)
    if _NOISE_LEVELS < high - low < _LEAST_SPREAD * white:
        black = low
        white = high
    return ((values - black) * np.float32(255 / (white - black)) + 0.5).clip(0, 255).astype(np.uint8)


def _in_srgb(image: Image.Image, profile: bytes | None, header: bytes) -> np.ndarray:
    """Convert an opaque image to sRGB by its ICC profile, or else by the colour tags in its file's header."""
    primaries, transfer = _code_points(header)
    transform = _to_srgb(profile, image.mode) if profile and transfer not in HDR else None
    if transform:
        return np.asarray(transform.apply(image))
    picture = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    if transfer in HDR:
        return tone_mapped(picture * np.uint16(257), transfer, primaries)  # from 8 bits to 16
    return gamut_mapped(picture, primaries) if primaries in TO_BT709 and not profile else picture


def _code_points(header: bytes) -> tuple[int, int]:
    """Return the H.273 numbers of an image's primaries and transfer function, or zeros if its header has none."""
    is_jpeg = header.startswith(b"\xff\xd8")
    tags = None if is_jpeg else _CODE_POINTS.search(header)
    if not tags:
        return 0, 0
    primaries, transfer = b"".join(tags.groups(b""))
    has_gain_map = b"tmap" in header[:64]  # the picture itself is then SDR
    return (0, 0) if transfer in HDR and has_gain_map else (primaries, transfer)


@lru_cache(maxsize=8)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from an ICC profile to sRGB, or None if the profile is sRGB's own or is unusable."""
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not (source.profile.profile_description or "").startswith(("sRGB IEC", "sRGB built-in")):
            return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None
