"""From colours that are tagged as in ITU-T H.273, HDR or of a wide gamut, to BT.709."""

from functools import cache

import numpy as np

# Transfer functions, by their numbers in H.273.
PQ = 16
HLG = 18
HDR = (PQ, HLG)
# And primaries.
BT709 = 1
BT2020 = 9
DISPLAY_P3 = 12

TO_BT709 = {
    BT2020: np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32),
    DISPLAY_P3: np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]], np.float32),
}
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_WHITE_NITS = 203  # HDR's reference white (ITU-R BT.2408)
_KNEE = 0.6  # brighter than this share of white is rolled off
_GAMMA = 2.2
_VIDEO_GAMMA = 2.4  # of ITU-R BT.1886


def tone_mapped(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Convert a 16-bit HDR picture (BT.2100) to 8-bit BT.709 RGB. `transfer` is PQ or HLG.

    Mid-tones keep their brightness, and highlights are compressed without changing their hue.
    """
    light = _linear_light(transfer)[signal >> 4]  # the table goes by the top 12 bits
    if transfer == HLG:
        light *= (1000 * (light @ _BT2020_LUMA) ** 0.2)[..., None]  # HLG's system gamma, on a 1,000-nit display
    if primaries != BT709:
        light = np.maximum(light @ TO_BT709.get(primaries, TO_BT709[BT2020]).T, 0)
    light /= _WHITE_NITS
    # A pixel whose brightest channel is over the knee has all three scaled down, by a curve that approaches white.
    peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], _KNEE))
    rolled = 1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE)
    return (255 * (light * (rolled / peak)[..., None]) ** (1 / _VIDEO_GAMMA) + 0.5).astype(np.uint8)


def gamut_mapped(picture: np.ndarray, primaries: int) -> np.ndarray:
    """Convert an 8-bit picture of standard range to BT.709's primaries."""
    light = (np.linspace(0, 1, 256, dtype=np.float32) ** _GAMMA)[picture] @ TO_BT709[primaries].T
    return (255 * light.clip(0, 1) ** (1 / _GAMMA) + 0.5).astype(np.uint8)


@cache
def _linear_light(transfer: int) -> np.ndarray:
    """Return a table of linear light for each 12-bit signal: nits for PQ, and scene light from 0 to 1 for HLG.

    The formulas and their constants are those of ITU-R BT.2100.
    """
    signal = np.linspace(0, 1, 4096, dtype=np.float32)
    if transfer == PQ:
        root = signal ** (32 / 2523)
        return 10_000 * (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
    return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
