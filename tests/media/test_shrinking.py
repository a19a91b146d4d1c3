import av
import cv2
import numpy as np
import pytest

from flobject_scale.media.video.render import Renderer
from flobject_scale.media.video.shrinking import shrunk
from flobject_scale.vision.picture import grey
from tests.support.films import difference, scenery


@pytest.mark.parametrize("size", [(455, 256), (641, 360), (33, 17)], ids=str)
def test_a_plane_is_shrunk_by_area(size):
    luma = grey(scenery(1, 1282, 722))
    plain = cv2.resize(luma, size, interpolation=cv2.INTER_AREA)
    np.testing.assert_allclose(shrunk(av.VideoFrame.from_ndarray(luma, "gray"), 0, *size), plain, atol=1)


@pytest.mark.parametrize("pixels", ["yuv420p", "yuvj420p", "yuv422p", "yuv444p"])
@pytest.mark.parametrize("matrix", ["ITU601", "ITU709"])
def test_colours_come_back(pixels, matrix):
    picture = scenery(1, 640, 360)
    frame = av.VideoFrame.from_ndarray(picture, "rgb24").reformat(format=pixels, dst_colorspace=matrix)
    frame.colorspace = {"ITU601": 6, "ITU709": 1}[matrix]
    assert difference(picture, Renderer().render(frame, 455, 256)) < 1


@pytest.mark.parametrize("pixels", ["yuv420p", "yuvj420p"])
def test_luma_has_the_full_range(pixels):
    picture = scenery(1, 640, 360)
    frame = av.VideoFrame.from_ndarray(picture, "rgb24").reformat(format=pixels)
    assert difference(grey(picture), Renderer().luma(frame, 455, 256)) < 1
