"""Results as ordinary files."""

import base64
import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import IO, Any

import cv2
import numpy as np

_TICK = Fraction(1, 90_000)  # of a video's clock, in seconds


def encode_flo(flow: np.ndarray) -> bytes:
    """Encode a flow in Middlebury's format: a tag, width, height, and then (dx, dy) for each pixel."""
    return b"".join([_flo_header(*flow.shape[1::-1]), np.ascontiguousarray(flow, "<f4").data])


def write_flo(file: IO[bytes], flow: np.ndarray, width: int, height: int) -> None:
    """Write a flow in Middlebury's format, enlarged to that size a row at a time. Its vectors stay as they are."""
    file.write(_flo_header(width, height))
    rows = ((np.arange(height) + 0.5) * len(flow) / height).astype(int)
    for row, repeats in zip(flow, np.bincount(rows), strict=True):
        wide = cv2.resize(row[None], (width, 1), interpolation=cv2.INTER_NEAREST_EXACT)
        file.writelines([np.ascontiguousarray(wide, "<f4").data] * repeats)


def _flo_header(width: int, height: int) -> bytes:
    return b"PIEH" + np.array([width, height], "<i4").tobytes()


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
    """Encode RGB pictures at a constant rate, as `write_mp4` does."""
    sink = io.BytesIO()
    write_mp4(sink, ((number / rate, picture) for number, picture in enumerate(pictures)), rate)
    return sink.getvalue()


def write_mp4(sink: str | IO[bytes], frames: Iterable[tuple[float, np.ndarray]], rate: float) -> None:
    """Write RGB pictures, each with its time in seconds, as an H.264 MP4 that browsers and phones play.

    `rate` is the usual number of frames a second. An odd last row or column is dropped.
    """
    import av

    with av.open(sink, "w", format="mp4") as container:
        options = {"crf": "20", "preset": "veryfast", "colorspace": "smpte170m"}  # the matrix that PyAV converts with
        stream = container.add_stream("h264", rate=Fraction(rate).limit_denominator(1001), options=options)
        stream.codec_context.time_base = _TICK
        stamp = -1
        for number, (time, picture) in enumerate(frames):
            if not number:
                stream.height, stream.width = (max(side - side % 2, 2) for side in picture.shape[:2])
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture[: stream.height, : stream.width]), "rgb24")
            stamp = max(round(time / _TICK), stamp + 1)
            frame.pts = stamp
            frame.time_base = _TICK
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
