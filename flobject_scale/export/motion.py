"""Write predicted motion as files."""

from flobject_scale.media import jpeg
from flobject_scale.media.drawing import arrows
from flobject_scale.media.encode import encode_flo
from flobject_scale.motion.prediction import Prediction
from flobject_scale.store.folder import Folder


def save_field(folder: Folder, name: str, prediction: Prediction, number: int) -> dict[str, str]:
    """Write one motion field as NAME.flo and NAME.arrows.jpg, and return their URIs."""
    flow = prediction.flow(number)
    folder.write(f"{name}.flo", encode_flo(flow))
    folder.write(f"{name}.arrows.jpg", jpeg.encode(arrows(prediction.image, flow), jpeg.OVERLAY_QUALITY))
    return {"flow": f"{folder.uri}/{name}.flo", "arrows": f"{folder.uri}/{name}.arrows.jpg"}
