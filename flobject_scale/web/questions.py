"""Questions about a picture. Each is asked by GET about a `frame_id`, and by POST about an upload."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Depends, File, Query, UploadFile

from flobject_scale.alignment.pictures import align_pictures
from flobject_scale.api.store import Store
from flobject_scale.export.motion import arrows_of
from flobject_scale.media import drawing
from flobject_scale.motion.prediction import ObjectMotion
from flobject_scale.motion.resizing import scaled_field
from flobject_scale.names import DEFAULT_MODEL, Context
from flobject_scale.objects.segmentation import THRESHOLD
from flobject_scale.vision.flow import pixel_grid
from flobject_scale.web import answers
from flobject_scale.web.answers import Hit, as_flo, as_jpeg, as_png
from flobject_scale.web.parameters import By, Frame, Labels
from flobject_scale.web.service import Picture, Served

_ALIGNED_SIDE = 384

Threshold = Annotated[float, Query(ge=0, le=1, description="The objectness above which a pixel is an object's.")]
Model = Annotated[str, Query(pattern=r"^[a-z0-9_-]{1,64}$", description="Which of the store's models.")]


async def stored(service: Served, frame_id: Frame) -> Picture:
    """Return the picture of a GET: a stored frame, or a kept upload."""
    return await service.quick.run(lambda: service.picture(frame_id))


async def uploaded(
    service: Served, file: Annotated[UploadFile, File(description="JPEG, PNG, WebP, HEIC...")]
) -> Picture:
    """Return the picture of a POST."""
    return await service.quick.run(lambda: service.checked_picture(file.file.read()))


def routes(method: str, get_picture: Callable[..., Awaitable[Picture]]) -> APIRouter:
    """Return the questions' routes for one HTTP method. `get_picture` gets the picture from a request."""
    router = APIRouter(tags=[f"questions by {method}"])
    picture_dependency = Depends(get_picture)

    @router.api_route("/analyze", methods=[method])
    async def analyze(
        service: Served,
        model: Model = DEFAULT_MODEL,
        threshold: Threshold = THRESHOLD,
        picture: Picture = picture_dependency,
    ) -> answers.Analysis:
        """What looks like the things that moved on their own in the store's videos."""
        return await service.run_heavy(picture, lambda: _analysis(service.store, picture, model, threshold))

    @router.api_route("/align", methods=[method])
    async def align(service: Served, other: Frame, picture: Picture = picture_dependency) -> answers.Alignment:
        """SIFT Flow to another picture: this(p) ~ other(p + flow(p))."""
        return await service.run_heavy(picture, lambda: _alignment(service.store, picture, service.picture(other)))

    @router.api_route("/motion", methods=[method])
    async def motion(
        service: Served,
        k: Annotated[int, Query(ge=1, le=10, description="The most fields.")] = 5,
        by: By = None,
        picture: Picture = picture_dependency,
    ) -> answers.Motion:
        """How the picture's objects, its scene and the camera may move."""
        return await service.run_heavy(picture, lambda: _motion(service.store, picture, k, by))

    @router.api_route("/parse", methods=[method])
    async def parse(service: Served, picture: Picture = picture_dependency) -> answers.Parse:
        """A class for every pixel, from similar labelled scenes."""
        return await service.run_heavy(picture, lambda: _parse(service.store, picture))

    @router.api_route("/detect", methods=[method])
    async def detect(
        service: Served,
        label: Labels,
        context: Annotated[Context | None, Query(description="What says which objects to expect where.")] = None,
        min_score: Annotated[float, Query(ge=0, le=1, description="Leave out boxes that score less.")] = 0.0,
        picture: Picture = picture_dependency,
    ) -> answers.Detections:
        """Scored boxes, best first."""

        def work() -> answers.Detections:
            detections = []
            for detection in service.store.detect(picture.shown, context=context, labels=label, min_score=min_score):
                detections.append(replace(detection, box=tuple(picture.in_original_pixels(detection.box))))
            return answers.Detections(width=picture.width, height=picture.height, detections=detections)

        return await service.run_heavy(picture, work)

    return router


def _analysis(store: Store, picture: Picture, model: str, threshold: float) -> answers.Analysis:
    """Find a picture's objects, and encode the maps and overlays."""
    analyzer = store.analyzer(model)
    analysis = analyzer.analyze(picture.shown, threshold=threshold)
    objects = []
    for number, thing in enumerate(analysis.objects, 1):
        box = tuple(picture.in_original_pixels(thing.box))
        outline = [picture.in_original_pixels(polygon) for polygon in drawing.outlines(analysis.instances == number)]
        objects.append(answers.Object(label="object", score=thing.score, box=box, topic=thing.topic, outline=outline))
    return answers.Analysis(
        width=picture.width,
        height=picture.height,
        objects=objects,
        objectness=as_png(analysis.objectness),
        topics=as_png(analysis.topics),
        instances=as_png(analysis.instances),
        objects_overlay=as_jpeg(drawing.objects_overlay(picture.shown, analysis)),
        objectness_overlay=as_jpeg(drawing.objectness_overlay(picture.shown, analysis)),
        topics_overlay=as_jpeg(drawing.topic_overlay(picture.shown, analysis, analyzer.model.is_object)),
    )


def _alignment(store: Store, first: Picture, second: Picture) -> answers.Alignment:
    """Align two pictures at their reduced size, and give the flow in their original pixels."""
    settings = store.settings()
    settings = settings.model_copy(update={"align": settings.align.model_copy(update={"long_side": _ALIGNED_SIDE})})
    alignment = align_pictures(first.shown, second.shown, settings)
    first_scale = np.float32(first.width / first.shown.shape[1])
    second_scale = np.float32(second.width / second.shown.shape[1])
    # Scale both ends of each vector to its own picture's size, and subtract them again.
    centres = pixel_grid(*alignment.flow.shape[:2]) + 0.5
    flow = (centres + alignment.flow) * second_scale - centres * first_scale
    warped = as_jpeg(alignment.picture(second.shown))
    return answers.Alignment(
        width=first.width, height=first.height, flow=as_flo(flow), warped=warped, energy=alignment.energy
    )


def _motion(store: Store, picture: Picture, k: int, by: str | None) -> answers.Motion:
    """Predict motion fields for a picture, and give each in its original pixels, with an overlay of arrows."""
    prediction = store.motion(picture.shown, k, by=by)
    scale = picture.width / picture.shown.shape[1]
    fields = [
        answers.MotionField(
            likelihood=field.likelihood,
            objects=[motion and _object_motion(motion) for motion in scaled_field(field, scale).objects],
            camera_move=field.camera_move,
            donor=Hit.of(field.donor),
            flow=as_flo(prediction.flow(number) * np.float32(scale)),
            overlay=as_jpeg(arrows_of(prediction, number)),
        )
        for number, field in enumerate(prediction.fields)
    ]
    objects = [
        answers.Detected(label="object", score=region.score, box=tuple(picture.in_original_pixels(region.box)))
        for region in prediction.objects
    ]
    size = {"width": picture.width, "height": picture.height}
    return answers.Motion(**size, objects=objects, fields=fields, reason=prediction.reason)


def _object_motion(motion: ObjectMotion) -> answers.ObjectMotion:
    return answers.ObjectMotion(**vars(motion) | {"donor": Hit.of(motion.donor.plain())})


def _parse(store: Store, picture: Picture) -> answers.Parse:
    """Give each of a picture's pixels a class, and encode the maps and the overlay."""
    parse = store.parse(picture.shown)
    overlay, colours = drawing.tinted(picture.shown, parse.classes, parse.names)
    return answers.Parse(
        width=picture.width,
        height=picture.height,
        classes=as_png(parse.classes),
        confidence=as_png(parse.confidence),
        names=parse.names,
        shares=parse.shares(),
        voters=list(map(Hit.of, parse.voters)),
        overlay=as_jpeg(overlay),
        colours={parse.names[class_id]: f"#{bytes(colour).hex()}" for class_id, colour in colours.items()},
    )
