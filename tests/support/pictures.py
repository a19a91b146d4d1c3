"""One scene in many encodings, and whether a picture shows it."""

import io
from functools import partial

import av
import numpy as np
import pytest
from av.video.reformatter import ColorRange

from flobject_scale.media import jpeg
from flobject_scale.media.extraction.piece import extract_piece
from flobject_scale.media.pieces import Piece
from flobject_scale.settings import Extract
from tests.support import films
from tests.support.films import difference, scenery

SCENE = scenery(5)
write_video = partial(films.write_video, options={"crf": "4"})


def first_picture(path):
    with path.open("rb") as file:
        return jpeg.decode(extract_piece(file, Piece(), Extract(size=180, quality=100)).rows[0]["image"])


def assert_shows(picture, wanted, within=3):
    assert picture.shape[1] / picture.shape[0] == pytest.approx(wanted.shape[1] / wanted.shape[0], rel=0.02)
    assert difference(picture, wanted) < within


def as_hdr(picture, transfer):
    """BT.2408's mapping of SDR into HDR, with white at 203 nits."""
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = 203 * (picture / 255) ** 2.4 @ to_bt2020.T
    if transfer == 16:
        power = (nits / 10_000) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        scene = nits / 1000 * (nits @ [0.2627, 0.678, 0.0593] / 1000)[..., None] ** (-1 / 6)
        signal = np.where(
            scene <= 1 / 12, np.sqrt(3 * scene), 0.178833 * np.log(np.abs(12 * scene - 0.284669)) + 0.559911
        )
    frame = av.VideoFrame.from_ndarray((signal * 65535).astype(np.uint16), "rgb48le")
    return frame.reformat(format="yuv420p10le", dst_colorspace="BT2020", dst_color_range=ColorRange.MPEG)


def saved(image, kind, **options):
    sink = io.BytesIO()
    image.save(sink, kind, **options)
    return sink.getvalue()
