"""JPEG for the store's own pictures and for overlays. A user's file is decoded by `images`."""

import cv2
import numpy as np

OVERLAY_QUALITY = 90


def encode(picture: np.ndarray, quality: int) -> bytes:
    options = (cv2.IMWRITE_JPEG_QUALITY, quality)
    return cv2.imencode(".jpg", cv2.cvtColor(picture, cv2.COLOR_RGB2BGR), options)[1].tobytes()


def decode(data: bytes) -> np.ndarray:
    return np.asarray(cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB))
