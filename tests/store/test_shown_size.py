"""A source's size as a player shows it, from its coded size and a stored frame."""

import pytest

from flobject_scale.store.entries import Source
from flobject_scale.store.shown_size import shown_size

WHOLE = (0, 0, 1, 1)


@pytest.mark.parametrize(
    ("coded", "stored", "crop", "shown"),
    [
        pytest.param((3840, 2160), (455, 256), WHOLE, (3840, 2160), id="plain"),
        pytest.param((1920, 1080), (256, 455), WHOLE, (1080, 1920), id="turned"),
        pytest.param((1920, 1080), (607, 256), (0, 0.125, 1, 0.875), (1920, 1080), id="bars"),
        pytest.param((1440, 1080), (455, 256), WHOLE, (1920, 1080), id="wide pixels"),
        pytest.param((720, 480), (341, 256), WHOLE, (639, 480), id="narrow pixels, to within one"),
        pytest.param((352, 480), (128, 96), WHOLE, (640, 480), id="coded tall and shown wide"),
        pytest.param((256, 144), (72, 256), WHOLE, (144, 512), id="turned, with wide pixels"),
        pytest.param((None, None), (455, 256), WHOLE, (455, 256), id="unknown"),
    ],
)
def test_shown_size(coded, stored, crop, shown):
    source = Source.model_construct(kind="video", width=coded[0], height=coded[1])
    assert shown_size(source, {"width": stored[0], "height": stored[1], "crop": crop}) == shown
