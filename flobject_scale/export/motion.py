"""Write predicted motion as files."""

from flobject_scale.media import jpeg
from flobject_scale.media.drawing import arrows
from flobject_scale.media.encode import encode_flo, encode_mp4
from flobject_scale.motion.prediction import Prediction
from flobject_scale.motion.synthesis import RATE
from flobject_scale.store.folder import Folder


def save_field(folder: Folder, name: str, prediction: Prediction, number: int) -> dict[str, str]:
    """Write one motion field as NAME.flo and NAME.arrows.jpg, and return their URIs."""
    flow = prediction.flow(number)
    folder.write(f"{name}.flo", encode_flo(flow))
    folder.write(f"{name}.arrows.jpg", jpeg.encode(arrows(prediction.image, flow), jpeg.OVERLAY_QUALITY))
    return {"flow": f"{folder.uri}/{name}.flo", "arrows": f"{folder.uri}/{name}.arrows.jpg"}


def save_clip(folder: Folder, stem: str, prediction: Prediction, number: int) -> str:
    """Write the still, animated by one neighbour's moving things, as STEM.motion.mp4, and return its URI."""
    folder.write(f"{stem}.motion.mp4", encode_mp4(prediction.clip(number), RATE))
    return f"{folder.uri}/{stem}.motion.mp4"
