"""The commands that bring labels in, and carry them over to other pictures."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from flobject_scale.cli.options import (
    Annotations,
    AsJson,
    ClassList,
    DryRun,
    EveryFrame,
    ImageFolder,
    Images,
    Labels,
    Only,
    SomeSources,
    Synonyms,
    with_store,
    with_store_and_workers,
)
from flobject_scale.cli.show import for_each_input, out_folder, show, stems_of_images
from flobject_scale.errors import UsageError
from flobject_scale.names import LIKELY_SCORE, Context, Task
from flobject_scale.progress import clock

if TYPE_CHECKING:
    from flobject_scale.api.store import Store

app = Typer()

_LEAST_SHOWN_SHARE = 0.005  # of a picture; less would be printed as 0%


@app.command()
@with_store_and_workers
def import_labels(
    store: "Store",
    annotations: Annotations,
    images: ImageFolder,
    classes: ClassList = None,
    only: Only = None,
    synonyms: Synonyms = None,
    as_json: AsJson = False,
) -> None:
    """Add annotated images and their labels."""
    result = store.import_labels(annotations, images, classes=classes, only=only, synonyms=synonyms)
    line = f"{result.images:,} images with {result.objects:,} objects; {result.changed:,} new or changed"
    if result.skipped:
        line += f"; {len(result.skipped):,} records skipped"
    show(asdict(result), [line], as_json)


@app.command()
@with_store_and_workers
def annotate(
    store: "Store",
    sources: SomeSources = None,
    task: Annotated[Task | None, Option(help="By default `parse` if whole scenes are labelled, else `detect`.")] = None,
    drop: Annotated[bool, Option("--drop", help="Delete the results instead.")] = False,
    every_frame: EveryFrame = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Label the corpus from the labelled images."""
    if drop:
        if task or every_frame or dry_run:
            raise UsageError("--drop deletes the results of either task, and takes only sources")
        frames = store.drop_annotations(sources or ())
        show({"dropped": frames}, [f"dropped the results of {frames:,} frames"], as_json)
        return
    result = store.annotate(task, sources or (), every_frame=every_frame, dry_run=dry_run)
    verb = "are due for" if dry_run else "were annotated by"
    show(asdict(result), [f"{result.frames:,} frames {verb} `{result.task}`"], as_json)


@app.command()
@with_store
def labels(
    store: "Store",
    classes: Annotated[list[str] | None, Argument(metavar="[CLASS...]", help="List what has all of these.")] = None,
    label: Labels = None,
    as_json: AsJson = False,
) -> None:
    """Count the classes, or list the images and shots that have some."""
    wanted = [*(classes or ()), *(label or ())]
    if wanted:
        places = store.having(wanted)
        lines = [_place_line(place) for place in places]
        show({"labels": wanted, "found": places}, lines or ["nothing has all of those"], as_json)
        return
    counts = store.labels()
    cells: list[tuple[object, ...]] = [("id", "images", "objects", "shots", "class")]
    for count in counts:
        cells.append(("" if count.id is None else count.id, count.images, count.objects, count.shots, count.label))
    show({"classes": list(map(asdict, counts))}, ["{:>5}{:>9}{:>9}{:>9}  {}".format(*row) for row in cells], as_json)


@app.command()
@with_store
def parse(
    store: "Store",
    images: Images,
    out: Annotated[str, Option(metavar="DIR", help="For STEM.png, STEM.confidence.png and STEM.overlay.jpg.")],
    as_json: AsJson = False,
) -> None:
    """Give every pixel a class, from similar labelled scenes."""
    from flobject_scale.export.labels import protect_masks, save_parse
    from flobject_scale.media.framing import read_picture

    settings = store.settings()
    folder = out_folder(out, settings)
    stems = stems_of_images(images, settings)
    protect_masks(folder, stems.values())

    def answer(image: str) -> None:
        result = store.parse(image)
        mask = save_parse(folder, stems[image], read_picture(image, settings), result)
        shares = result.shares()
        record = {"image": image, "mask": mask, "classes": shares, "voters": list(map(asdict, result.voters))}
        parts = (*shares.items(), ("none of these", 1 - sum(shares.values())))
        listed = ", ".join(f"{name} {share:.0%}" for name, share in parts if share >= _LEAST_SHOWN_SHARE)
        show(record, [f"{image}: {listed}"], as_json)

    for_each_input(list(stems), answer, "image", as_json)


@app.command()
@with_store
def detect(
    store: "Store",
    images: Images,
    context: Annotated[
        Context | None, Option(help="What to expect where; by default `none`, or `clusters` if classic.")
    ] = None,
    label: Labels = None,
    min_score: Annotated[
        float | None, Option(min=0, max=1, help=f"By default --json gives all, and text those from {LIKELY_SCORE}.")
    ] = None,
    out: Annotated[str | None, Option(metavar="DIR", help="For STEM.boxes.jpg, and coco-results.json.")] = None,
    as_json: AsJson = False,
) -> None:
    """Find scored boxes, helped by what similar labelled scenes hold."""
    from flobject_scale.export.labels import DetectionWriter, worth_showing
    from flobject_scale.media.framing import read_picture

    settings = store.settings()
    writer = DetectionWriter(out_folder(out, settings), store.labels()) if out else None
    stems = stems_of_images(images, settings)

    def answer(image: str) -> None:
        detections = store.detect(image, context=context, labels=label or (), min_score=min_score or 0)
        shown = worth_showing(detections, min_score)
        lines = [
            "  {:.2f}  {}  {:.0f}, {:.0f}, {:.0f} x {:.0f}".format(detection.score, detection.label, *detection.box)
            for detection in shown
        ]
        record = {"image": image, "detections": list(map(asdict, detections))}
        show(record, [image, *(lines or ["  nothing"])], as_json)
        if writer:
            writer.add(stems[image], read_picture(image, settings), detections, shown)

    for_each_input(list(stems), answer, "image", as_json)
    if writer:
        writer.finish()


def _place_line(place: dict[str, Any]) -> str:
    """Describe a labelled image or an annotated shot, as `Store.having` returns them."""
    parts = [place["source"]]
    if place["time"] is not None:
        parts.append(f"{clock(place['start'])} to {clock(place['end'])}")
    parts.append(f"by {' and '.join(place['by'])}")
    return "  ".join(parts)
