"""Write an alignment as files."""

import cv2
import numpy as np

from flobject_scale.alignment.result import Alignment
from flobject_scale.media.drawing import flow_colours
from flobject_scale.media.encode import encode_flo, encode_png


def alignment_files(alignment: Alignment, second: np.ndarray) -> dict[str, bytes]:
    """Return the flow, the warped second picture, the flow in colour and the confidence, by their files' suffixes."""
    return {
        ".flo": encode_flo(alignment.flow),
        ".warped.png": encode_png(alignment.picture(second)),
        ".flow.png": encode_png(flow_colours(alignment.flow)),
        ".confidence.png": encode_png(cv2.convertScaleAbs(alignment.confidence, alpha=255)),
    }
