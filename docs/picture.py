"""Draw the README's picture. FLOBJECT_DATA names the folder of the benchmarks' data."""

import os
import tempfile
from itertools import islice
from pathlib import Path

import av
import numpy as np

from flobject_scale import open_store
from flobject_scale.media import jpeg
from flobject_scale.media.drawing import objects_overlay
from flobject_scale.vision.picture import resized

DATA = Path(os.environ["FLOBJECT_DATA"])
FRAMES = (
    ("movies/bigbuckbunny.mp4", 112),
    ("people/intel-one-by-one-person.mp4", 150),
    ("traffic/intel-car-detection.mp4", 85),
)


def main() -> None:
    columns = []
    with tempfile.TemporaryDirectory() as folder:
        store = open_store(folder)
        store.run([DATA / "clips", DATA / "motion-masks/videos"], exclude=["*unny*", "intel-*"])
        for name, number in FRAMES:
            with av.open(str(DATA / "clips" / name)) as film:
                still = next(islice(film.decode(video=0), number, None)).to_ndarray(format="rgb24")
            panels = (resized(each, 400, 225) for each in (still, objects_overlay(still, store.analyze(still))))
            columns.append(np.vstack([np.pad(each, ((0, 4), (0, 4), (0, 0)), constant_values=255) for each in panels]))
    Path(__file__).with_name("objects.jpg").write_bytes(jpeg.encode(np.hstack(columns)[:-4, :-4], 88))


if __name__ == "__main__":
    main()
