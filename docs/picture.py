"""Draw the README's picture from the demo's clips, with both feature sets."""

import tempfile
from pathlib import Path

import av
import numpy as np

from flobject_scale import open_store
from flobject_scale.cli.demo import sample_clips
from flobject_scale.media import jpeg
from flobject_scale.media.drawing import objectness_overlay
from flobject_scale.vision.picture import scaled

FRAME = 112


def main() -> None:
    clips = sample_clips()
    with av.open(str(clips[1])) as film:
        still = scaled(list(film.decode(video=0))[FRAME].to_ndarray(format="rgb24"), 480 / 1280)
    panels = [still]
    with tempfile.TemporaryDirectory() as folder:
        for features in ("classic", "learned"):
            store = open_store(folder, features=features, settings={"extract.every": 0.4}, workers=0)
            store.run(clips)
            panels.append(objectness_overlay(still, store.analyze(still)))
    row = np.hstack([np.pad(panel, ((0, 0), (0, 6), (0, 0)), constant_values=255) for panel in panels])
    Path(__file__).with_name("objectness.jpg").write_bytes(jpeg.encode(row[:, :-6], 85))


if __name__ == "__main__":
    main()
