"""Questions about a picture. Each is asked by GET about a `frame_id`, and by POST about an upload."""

from collections.abc import Awaitable, Callable
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Depends, File, Query, UploadFile

from flobject_scale.media import drawing
from flobject_scale.names import DEFAULT_MODEL, Context
from flobject_scale.objects.segmentation import THRESHOLD
from flobject_scale.search.alignment import align_pictures
from flobject_scale.vision.flow import pixel_grid
from flobject_scale.web import answers
from flobject_scale.web.answers import Box, Hit, as_flo, as_jpeg, as_png
from flobject_scale.web.parameters import By, Frame, Labels
from flobject_scale.web.service import Picture, Served

_ALIGNED_SIDE = 384

Threshold = Annotated[float, Query(ge=0, le=1, description="The objectness above which a pixel is an object's.")]
Model = Annotated[str, Query(pattern=r"^[a-z0-9_-]{1,64}$", description="Which of the store's models.")]


async def stored(service: Served, frame_id: Frame) -> Picture:
    return await service.quick.run(lambda: service.picture(frame_id))


async def uploaded(
    service: Served, image: Annotated[UploadFile, File(description="JPEG, PNG, WebP, HEIC...")]
) -> Picture:
    return await service.quick.run(lambda: service.checked(image.file.read()))


def routes(method: str, source: Callable[..., Awaitable[Picture]]) -> APIRouter:
    router, given = APIRouter(tags=[f"questions by {method}"]), Depends(source)

    @router.api_route("/analyze", methods=[method])
    async def analyze(
        service: Served,
        model: Model = DEFAULT_MODEL,
        threshold: Threshold = THRESHOLD,
        picture: Picture = given,
    ) -> answers.Analysis:
        """What looks like the things that moved on their own in the store's videos."""

        def work() -> answers.Analysis:
            analyzer = service.store.analyzer(model)
            found = analyzer.analyze(picture.shown, threshold=threshold)
            return answers.Analysis(
                width=picture.width,
                height=picture.height,
                objects=[
                    answers.Object(
                        label="object",
                        score=each.score,
                        topic=each.topic,
                        box=picture.in_own_pixels(each.box),
                        outline=[
                            picture.in_own_pixels(points) for points in drawing.outlines(found.instances == number)
                        ],
                    )
                    for number, each in enumerate(found.objects, 1)
                ],
                objectness=as_png(found.objectness),
                topics=as_png(found.topics),
                instances=as_png(found.instances),
                objects_overlay=as_jpeg(drawing.objects_overlay(picture.shown, found)),
                objectness_overlay=as_jpeg(drawing.objectness_overlay(picture.shown, found)),
                topics_overlay=as_jpeg(drawing.topic_overlay(picture.shown, found, analyzer.model.is_object)),
            )

        return await service.in_turn(picture, work)

    @router.api_route("/align", methods=[method])
    async def align(service: Served, other: Frame, picture: Picture = given) -> answers.Alignment:
        """SIFT Flow to another picture: this(p) ~ other(p + flow(p))."""

        def work() -> answers.Alignment:
            second, settings = service.picture(other), service.store.settings().align
            found = align_pictures(
                picture.shown, second.shown, settings.model_copy(update={"long_side": _ALIGNED_SIDE})
            )
            ours, theirs = (np.float32(each.width / each.shown.shape[1]) for each in (picture, second))
            places = pixel_grid(*found.flow.shape[:2]) + 0.5
            flow, warped = (places + found.flow) * theirs - places * ours, as_jpeg(found.warp(second.shown))
            return answers.Alignment(
                width=picture.width, height=picture.height, flow=as_flo(flow), warped=warped, energy=found.energy
            )

        return await service.in_turn(picture, work)

    @router.api_route("/motion", methods=[method])
    async def motion(
        service: Served,
        k: Annotated[int, Query(ge=1, le=10, description="The most fields.")] = 5,
        by: By = None,
        picture: Picture = given,
    ) -> answers.Motion:
        """Plausible motion fields, each carried over from another video."""

        def work() -> answers.Motion:
            prediction, fields = service.store.motion(picture.shown, k, by=by), []
            for number, hit in enumerate(prediction.hits):
                flow = prediction.flow(number)
                own, overlay = flow * np.float32(picture.width / flow.shape[1]), drawing.arrows(picture.shown, flow)
                fields.append(answers.Field(donor=Hit.of(hit), flow=as_flo(own), overlay=as_jpeg(overlay)))
            return answers.Motion(width=picture.width, height=picture.height, fields=fields)

        return await service.in_turn(picture, work)

    @router.api_route("/parse", methods=[method])
    async def parse(service: Served, picture: Picture = given) -> answers.Parse:
        """A class for every pixel, from similar labelled scenes."""

        def work() -> answers.Parse:
            found = service.store.parse(picture.shown)
            overlay, colours = drawing.tinted(picture.shown, found.classes, found.names)
            return answers.Parse(
                width=picture.width,
                height=picture.height,
                classes=as_png(found.classes),
                confidence=as_png(found.confidence),
                names=found.names,
                shares=found.shares(),
                voters=list(map(Hit.of, found.voters)),
                overlay=as_jpeg(overlay),
                colours={found.names[key]: f"#{bytes(colour).hex()}" for key, colour in colours.items()},
            )

        return await service.in_turn(picture, work)

    @router.api_route("/detect", methods=[method])
    async def detect(
        service: Served,
        label: Labels,
        context: Annotated[Context | None, Query(description="What says which objects to expect where.")] = None,
        min_score: Annotated[float, Query(ge=0, le=1, description="Leave out boxes that score less.")] = 0.0,
        picture: Picture = given,
    ) -> answers.Detections:
        """Scored boxes, best first."""

        def work() -> answers.Detections:
            found = service.store.detect(picture.shown, context=context, labels=label, min_score=min_score)
            boxes = [Box(label=each.label, score=each.score, box=picture.in_own_pixels(each.box)) for each in found]
            return answers.Detections(width=picture.width, height=picture.height, detections=boxes)

        return await service.in_turn(picture, work)

    return router
