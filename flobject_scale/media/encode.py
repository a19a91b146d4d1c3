"""Results as ordinary files."""

import base64
import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import cv2
import numpy as np


def encode_flo(flow: np.ndarray) -> bytes:
    """Encode a flow in Middlebury's format: a tag, width, height, and then (dx, dy) for each pixel."""
    return b"".join([b"PIEH", np.array(flow.shape[1::-1], "<i4").data, np.ascontiguousarray(flow, "<f4").data])


def encode_png(picture: np.ndarray) -> bytes:
    """Encode a grey or RGB picture."""
    return cv2.imencode(".png", picture if picture.ndim == 2 else cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))[1].tobytes()


def encode_csv(rows: Iterable[Mapping[str, Any]], columns: Sequence[str] = ()) -> bytes:
    """Encode rows for a spreadsheet: with a byte order mark, and a quote before text that starts like a formula."""

    def escaped(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value

    rows = list(rows)
    text = io.StringIO()
    writer = csv.DictWriter(text, columns or list(rows[0]))
    writer.writeheader()
    writer.writerows({name: escaped(value) for name, value in row.items()} for row in rows)
    return text.getvalue().encode("utf-8-sig", "replace")


def data_url(data: bytes, kind: str) -> str:
    """Return a `data:` URL that holds the bytes. `kind` is their media type, such as image/png."""
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def encode_mp4(pictures: Iterable[np.ndarray], rate: int) -> bytes:
    """Encode RGB pictures as an H.264 MP4 that browsers and phones play. An odd last row or column is dropped."""
    import av

    sink = io.BytesIO()
    with av.open(sink, "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=rate, options={"crf": "20", "preset": "veryfast"})
        for number, picture in enumerate(pictures):
            if not number:
                stream.height, stream.width = (max(side - side % 2, 2) for side in picture.shape[:2])
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture[: stream.height, : stream.width]), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return sink.getvalue()
