"""A prediction at another size, for drawing it."""

from dataclasses import replace

import cv2
import numpy as np

from flobject_scale.media.framing import Framing
from flobject_scale.motion.prediction import Field, ObjectMotion, Prediction
from flobject_scale.objects.analyzer import Region
from flobject_scale.vision.picture import resized


def for_image(prediction: Prediction, image: np.ndarray) -> Prediction:
    """Return a prediction in the pixels of a resized copy of its image."""
    height, width = image.shape[:2]
    scale = max(height, width) / max(prediction.instances.shape)
    return replace(
        prediction,
        image=image,
        framing=Framing(image.shape, prediction.framing.box),
        objects=[scaled_region(region, scale) for region in prediction.objects],
        instances=resized(prediction.instances, width, height, cv2.INTER_NEAREST_EXACT),
        fields=[scaled_field(field, scale) for field in prediction.fields],
    )


def scaled_region(region: Region, scale: float) -> Region:
    x, y, width, height = region.box
    left, top, right, bottom = (round(scale * side) for side in (x, y, x + width, y + height))
    return replace(region, box=(left, top, right - left, bottom - top))


def scaled_field(field: Field, scale: float) -> Field:
    objects = [motion and _scaled_motion(motion, scale) for motion in field.objects]
    return replace(field, objects=objects, camera=scale * field.camera, scene=scale * field.scene)


def _scaled_motion(motion: ObjectMotion, scale: float) -> ObjectMotion:
    x, y = motion.velocity
    return replace(motion, velocity=(scale * x, scale * y))
