"""Predict the motion of a still picture."""

import numpy as np

from flobject_scale.encoders.builtin import model_file
from flobject_scale.media.framing import Query, as_scene, read_picture
from flobject_scale.motion.neighbours import find_donors
from flobject_scale.motion.prediction import Field, ObjectMotion, Prediction
from flobject_scale.objects.analyzer import stored_analyzer
from flobject_scale.search.searcher import Searcher
from flobject_scale.settings import Choices
from flobject_scale.vision.picture import resized


def predict_motion(searcher: Searcher, image: Query, k: int, by: str | None, choices: Choices) -> Prediction:
    """Return k plausible motions of an image, from its neighbours in the index `by`."""
    whole = read_picture(image, searcher.settings)
    picture, framing = as_scene(whole, image, searcher.settings)
    analyzer = None
    objects = []
    instances = np.zeros(whole.shape[:2], np.uint16)
    if model_file(searcher.state, searcher.settings.features):
        analyzer = stored_analyzer(searcher.catalogue, choices)
        analysis = analyzer.analyze(whole)
        objects = analysis.objects
        instances = analysis.instances
    inside = framing.box.of(instances)
    donors = find_donors(searcher, picture, k, by)
    fields = []
    for donor in donors:
        flow = donor.flow_at(*inside.shape[::-1])
        camera = np.median(flow, axis=(0, 1), keepdims=True)
        scene = flow - camera
        motions: list[ObjectMotion | None] = []
        for number in range(1, len(objects) + 1):
            x, y = np.median(scene[inside == number], axis=0).tolist()
            motions.append(ObjectMotion((x, y), 0.0, donor.hit, mirrored=False))
        scene[inside > 0] = 0
        scene = resized(scene, *picture.shape[1::-1])
        fields.append(Field(1 / len(donors), motions, "pans", np.broadcast_to(camera, scene.shape), scene, donor.hit))
    return Prediction(whole, framing, objects, instances, fields, analyzer=analyzer)
