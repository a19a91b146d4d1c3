"""Write predicted motion as files."""

from collections.abc import Iterable, Iterator

import numpy as np

from flobject_scale.media import jpeg
from flobject_scale.media.drawing import Arrow, at_viewing_size, motion_overlay
from flobject_scale.media.encode import encode_mp4, write_flo
from flobject_scale.motion.clips import RATE
from flobject_scale.motion.prediction import Prediction
from flobject_scale.motion.resizing import for_image
from flobject_scale.store.folder import Folder
from flobject_scale.store.tables import packed
from flobject_scale.vision.picture import within

_PARTS_SIDE = 640  # pixels, at most. The parts are smooth, and would triple the size of a large picture's results


def save_fields(folder: Folder, stem: str, prediction: Prediction, size: tuple[int, int]) -> Iterator[dict[str, str]]:
    """Write each field as STEM.N.flo, STEM.N.parts.npz and STEM.N.arrows.jpg, and yield their URIs.

    `size` is the width and height of the original image, of which the prediction's may be a reduced copy.
    """
    long_side = max(prediction.instances.shape)
    shown = for_image(prediction, at_viewing_size(prediction.image))
    small = for_image(prediction, within(prediction.image, _PARTS_SIDE))
    for number in range(len(prediction.fields)):
        name = f"{stem}.{number + 1}"
        files = {"flow": f"{name}.flo", "parts": f"{name}.parts.npz", "arrows": f"{name}.arrows.jpg"}
        uris = {key: f"{folder.uri}/{file}" for key, file in files.items()}
        with folder.storage.writing(uris["flow"]) as path, open(path, "wb") as file:
            write_flo(file, prediction.flow(number) * np.float32(max(size) / long_side), *size)
        folder.write(files["parts"], _parts(small, number, max(size) / max(small.instances.shape)))
        folder.write(files["arrows"], jpeg.encode(arrows_of(shown, number), jpeg.OVERLAY_QUALITY))
        yield uris


def arrows_of(prediction: Prediction, number: int) -> np.ndarray:
    """Draw one field over its image: a bold arrow for each object, and thin ones for the scene and the camera."""
    shown = for_image(prediction, at_viewing_size(prediction.image))
    arrows = [
        Arrow(shown.mask(position), np.array(motion.velocity), motion.growth)
        for position, motion in enumerate(shown.fields[number].objects)
        if motion
    ]
    return motion_overlay(shown.image, shown.scene_flow(number) + shown.camera_flow(number), arrows)


def save_clip(folder: Folder, stem: str, frames: Iterable[np.ndarray]) -> str:
    """Write RGB frames as STEM.motion.mp4, and return its URI."""
    folder.write(f"{stem}.motion.mp4", encode_mp4(frames, RATE))
    return f"{folder.uri}/{stem}.motion.mp4"


def _parts(prediction: Prediction, number: int, scale: float) -> bytes:
    """Return an .npz file of the objects' masks and a field's three parts, with their vectors scaled."""
    flows = {
        "objects": prediction.object_flow(number),
        "scene": prediction.scene_flow(number),
        "camera": prediction.camera_flow(number),
    }
    return packed({"instances": prediction.instances, **{name: flow * scale for name, flow in flows.items()}})
