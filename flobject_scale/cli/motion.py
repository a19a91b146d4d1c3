"""`flobject motion`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from typer import Option, Typer

from flobject_scale.cli.options import AsJson, By, Images, with_store
from flobject_scale.cli.show import for_each_input, out_folder, show, stems_of_images
from flobject_scale.progress import clock

if TYPE_CHECKING:
    import numpy as np

    from flobject_scale.api.store import Store
    from flobject_scale.motion.prediction import Field, Prediction
    from flobject_scale.search.searcher import Hit

app = Typer()

ClipKind = Literal["move", "insert", "none"]

_LEAST_SIDE = 960  # pixels. A larger picture may be decoded smaller, as no result has finer detail


class _Clip(NamedTuple):
    frames: "Iterator[np.ndarray] | None"
    note: str  # what it shows, or why there is none
    donor: "Hit | None" = None  # of an inserted thing


@app.command()
@with_store
def motion(
    store: "Store",
    images: Images,
    out: Annotated[
        str, Option(metavar="DIR", help="For STEM.N.flo, STEM.N.parts.npz, STEM.N.arrows.jpg and STEM.motion.mp4.")
    ],
    k: Annotated[int, Option("-k", min=1, max=100, help="Motion fields, at most.")] = 5,
    clip: Annotated[
        ClipKind, Option(help="Move the picture's own objects, insert one from a similar scene, or write no clip.")
    ] = "move",
    by: By = None,
    as_json: AsJson = False,
) -> None:
    """Predict how still pictures might move, and animate them."""
    from flobject_scale.export.motion import save_clip, save_fields
    from flobject_scale.media.framing import as_scene, read_reduced
    from flobject_scale.motion.resizing import scaled_field, scaled_region

    settings = store.settings()
    folder = out_folder(out, settings)
    stems = stems_of_images(images, settings)

    def answer(image: str) -> None:
        stem = stems[image]
        picture, size = read_reduced(image, settings, _LEAST_SIDE)
        as_scene(picture, image, settings)  # refuses a blank picture by its name
        prediction = store.motion(picture, k, by=by)
        scale = max(size) / max(picture.shape[:2])
        saved = zip(prediction.fields, save_fields(folder, stem, prediction, size), strict=True)
        fields = [_field_record(scaled_field(field, scale)) | uris for field, uris in saved]
        made = _clip(store, prediction, clip, by)
        record = {
            "image": image,
            "objects": [asdict(scaled_region(region, scale)) for region in prediction.objects],
            "fields": fields,
            "reason": prediction.reason,
            "clip": made.frames and save_clip(folder, stem, made.frames),
            "clip_note": made.note,
            "clip_donor": made.donor and asdict(made.donor),
        }
        lines = list(_lines(image, stem, prediction))
        if clip != "none":
            lines.append(f"  {stem}.motion.mp4: {made.note}" if made.frames else f"  no clip: {made.note}")
        show(record, lines, as_json)

    for_each_input(list(stems), answer, "image", as_json)


def _clip(store: "Store", prediction: "Prediction", kind: ClipKind, by: str | None) -> _Clip:
    """Return the clip of that kind, or the reason that there is none."""
    from flobject_scale.motion.clips.moving import clip_of, first_with_movement

    if kind == "none":
        return _Clip(None, "none was asked for")
    if not prediction.analyzer:
        return _Clip(None, "this store has no model to find objects with; `flobject train` makes one")
    if kind == "insert":
        if not (insertion := store.insertion(prediction.image, by=by)):
            return _Clip(None, "no whole, moving thing of a similar scene fits on this picture's ground")
        manner = "as it was tracked" if insertion.tracked else "in one pose"
        return _Clip(insertion.frames(), f"a thing from {_place(insertion.donor)}, {manner}", insertion.donor)
    if not prediction.fields:
        return _Clip(None, "no motion is predicted")
    number = first_with_movement(prediction)
    if number is None:
        reason = "none of its objects is predicted to move" if prediction.objects else "it has no object"
        return _Clip(None, f"{reason}; try `--clip insert`")
    if not (frames := clip_of(prediction, number)):
        return _Clip(None, "what would move cannot be cut out cleanly from its background, or from what it touches")
    return _Clip(frames, f"its own objects, as in field {number + 1}")


def _field_record(field: "Field") -> dict[str, Any]:
    """Return a field's JSON, but for its files. The keys of its donor come first."""
    objects = [motion and asdict(motion) for motion in field.objects]
    return asdict(field.donor) | {"likelihood": field.likelihood, "camera_move": field.camera_move, "objects": objects}


def _lines(image: str, stem: str, prediction: "Prediction") -> Iterator[str]:
    """Yield a prediction in words: a line for the picture, and one for each field."""
    from flobject_scale.motion.clips.moving import visible_motions

    if not prediction.fields:
        yield f"{image}: no motion is predicted: {prediction.reason}"
        return
    count = len(prediction.objects)
    yield f"{image}: {count} {'object' if count == 1 else 'objects'}"
    for number, field in enumerate(prediction.fields):
        moving = sum(map(bool, visible_motions(prediction, number)))
        facts = f"likelihood {field.likelihood:.2f}, {moving} moving, camera {field.camera_move}"
        yield f"  {stem}.{number + 1}.flo: {facts}, from {_place(field.donor)}"


def _place(hit: "Hit") -> str:
    return hit.source if hit.time is None else f"{hit.source} at {clock(hit.time)}"
