import cv2
import numpy as np
import pytest
from scipy import fft

from flobject_scale import gist
from tests.support.films import scenery


def plain_gist(picture):
    """Every filter at full size."""
    grey = cv2.resize(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), (128, 128), interpolation=cv2.INTER_AREA).astype("f4")
    x = np.pad(np.log1p((grey - grey.min()) * 255 / np.ptp(grey)), 5, "symmetric")
    k = fft.fftfreq(138, 1 / 138).astype("f4")
    low_pass = np.exp(-(k**2 + k[:, None] ** 2) * 0.6931472 / 16)
    x -= fft.ifft2(fft.fft2(x) * low_pass).real
    x /= 0.2 + np.sqrt(np.abs(fft.ifft2(fft.fft2(x**2) * low_pass)))
    energy = np.abs(fft.ifft2(fft.fft2(np.pad(x[5:-5, 5:-5], 32, "symmetric")) * FILTERS))
    return energy[:, 32:-32, 32:-32].reshape(32, 4, 32, 4, 32).mean(axis=(2, 4)).ravel()


FREQUENCY = fft.fftfreq(192) + 1j * fft.fftfreq(192)[:, None]
FILTERS = np.array(
    [
        np.exp(
            -3.5 * (np.abs(FREQUENCY) / (0.3 / 1.85**scale) - 1) ** 2
            - 2 * np.pi * np.angle(FREQUENCY * np.exp(1j * np.pi * turn / 8)) ** 2
        ).round(7)
        for scale, turn in np.ndindex(4, 8)
    ],
    "f4",
)


@pytest.mark.parametrize("seed", range(3))
def test_the_cropped_spectra_give_the_plain_result(seed):
    fast, plain = gist(scenery(seed)), plain_gist(scenery(seed))
    assert np.linalg.norm(fast - plain) < 0.02 * np.linalg.norm(plain)


def test_a_flat_picture_gives_zeros():
    np.testing.assert_array_equal(gist(np.full((40, 60), 77, np.uint8)), np.zeros(512))


def test_other_arrays_are_refused():
    with pytest.raises(ValueError, match="uint8"):
        gist(np.zeros((40, 60, 3)))
