"""A prediction at another size, for drawing it."""

from dataclasses import replace

import cv2
import numpy as np

from flobject_scale.media.framing import Framing
from flobject_scale.motion.prediction import Field, ObjectMotion, Prediction
from flobject_scale.vision.picture import resized


def for_image(prediction: Prediction, image: np.ndarray) -> Prediction:
    """Return a prediction in the pixels of a resized copy of its image."""
    height, width = image.shape[:2]
    scale = max(height, width) / max(prediction.instances.shape)

    def resized_motion(motion: ObjectMotion | None) -> ObjectMotion | None:
        return motion and replace(motion, velocity=(scale * motion.velocity[0], scale * motion.velocity[1]))

    def resized_field(field: Field) -> Field:
        objects = list(map(resized_motion, field.objects))
        return replace(field, objects=objects, camera=scale * field.camera, scene=scale * field.scene)

    boxes = np.rint([scale * np.array(region.box) for region in prediction.objects]).astype(int).tolist()
    return replace(
        prediction,
        image=image,
        framing=Framing(image.shape, prediction.framing.box),
        objects=[replace(region, box=tuple(box)) for region, box in zip(prediction.objects, boxes, strict=True)],
        instances=resized(prediction.instances, width, height, cv2.INTER_NEAREST_EXACT),
        fields=list(map(resized_field, prediction.fields)),
    )
