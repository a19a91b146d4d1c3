"""The commands that bring labels in, and carry them over to other pictures."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from flobject_scale.cli.options import (
    Annotations,
    AsJson,
    ClassList,
    ImageFolder,
    Images,
    Labels,
    Only,
    Synonyms,
    with_store,
    with_store_and_workers,
)
from flobject_scale.cli.show import each_input, out_folder, show, stems_of_images
from flobject_scale.errors import UsageError
from flobject_scale.names import DEFAULT_CONTEXT, LIKELY_SCORE, Context, Task
from flobject_scale.progress import clock

if TYPE_CHECKING:
    from flobject_scale.api import Store

app = Typer()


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
    show(asdict(result), [line + f"; {len(result.skipped):,} records skipped" * bool(result.skipped)], as_json)


@app.command()
@with_store_and_workers
def annotate(
    store: "Store",
    sources: Annotated[
        list[str] | None, Argument(metavar="[SOURCE...]", help="Only these files, folders or globs.")
    ] = None,
    task: Annotated[Task, Option(help="Classes by their share of each frame, or boxes.")] = "parse",
    every_frame: Annotated[bool, Option("--every-frame", help="In place of one frame a shot.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only estimate the time.")] = False,
    as_json: AsJson = False,
) -> None:
    """Label the corpus from the labelled images."""
    result = store.annotate(task, sources or (), every_frame=every_frame, dry_run=dry_run)
    show(asdict(result), [f"{result.frames:,} frames {'are due' if dry_run else 'were annotated'}"], as_json)


@app.command()
@with_store
def labels(
    store: "Store",
    classes: Annotated[list[str] | None, Argument(metavar="[CLASS...]", help="List what has all of these.")] = None,
    label: Labels = None,
    as_json: AsJson = False,
) -> None:
    """Count the classes, or list the images and shots that have some."""
    if wanted := [*(classes or ()), *(label or ())]:
        found = store.having(wanted)
        lines = [
            each["source"] + f"  {clock(each['start'])} to {clock(each['end'])}" * (each["time"] is not None)
            for each in found
        ]
        show({"labels": wanted, "found": found}, lines or ["nothing has all of those"], as_json)
        return
    counts = store.labels()
    cells = [
        ("id", "images", "objects", "shots", "class"),
        *((c.id, c.images, c.objects, c.shots, c.label) for c in counts),
    ]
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
    from flobject_scale.media import jpeg
    from flobject_scale.media.drawing import class_overlay
    from flobject_scale.media.encode import encode_png
    from flobject_scale.media.framing import read_picture

    settings = store.settings()
    folder = out_folder(out, settings)
    stems, there = stems_of_images(images, settings), set(folder.paths())
    for stem in stems.values():  # results are named like class masks, and must not replace true ones
        if f"{stem}.png" in there and f"{stem}.confidence.png" not in there:
            raise UsageError(f"a result would overwrite {folder.uri}/{stem}.png; give --out another folder")

    def answer(image: str) -> None:
        result, stem = store.parse(image), stems[image]
        folder.write(f"{stem}.png", encode_png(result.classes.astype("u1" if max(result.names) < 256 else "u2")))
        folder.write(f"{stem}.confidence.png", encode_png((255 * result.confidence).round().astype("u1")))
        overlay = class_overlay(read_picture(image, settings), result.classes, result.names)
        folder.write(f"{stem}.overlay.jpg", jpeg.encode(overlay, 90))
        shares = result.shares()
        record = {
            "image": image,
            "mask": f"{folder.uri}/{stem}.png",
            "classes": shares,
            "voters": list(map(asdict, result.voters)),
        }
        show(
            record,
            [f"{image}: " + ", ".join(f"{name} {share:.0%}" for name, share in shares.items() if share >= 0.005)],
            as_json,
        )

    each_input(list(stems), answer, "image", as_json)


@app.command()
@with_store
def detect(
    store: "Store",
    images: Images,
    context: Annotated[Context, Option(help="What says which objects to expect where.")] = DEFAULT_CONTEXT,
    label: Labels = None,
    min_score: Annotated[
        float | None, Option(min=0, max=1, help=f"By default --json gives all, and text those from {LIKELY_SCORE}.")
    ] = None,
    out: Annotated[str | None, Option(metavar="DIR", help="For STEM.boxes.jpg, and coco-results.json.")] = None,
    as_json: AsJson = False,
) -> None:
    """Find scored boxes, helped by what similar labelled scenes hold."""
    from flobject_scale.media import jpeg
    from flobject_scale.media.drawing import box_overlay
    from flobject_scale.media.framing import read_picture

    settings = store.settings()
    folder = out_folder(out, settings) if out else None
    stems, ids = (
        stems_of_images(images, settings),
        {each.label: each.id for each in store.labels()},
    )
    results: list[dict[str, Any]] = []

    def answer(image: str) -> None:
        found, stem = store.detect(image, context=context, labels=label or (), min_score=min_score or 0), stems[image]
        likely = [each for each in found if min_score is not None or each.score >= LIKELY_SCORE] or found[:3]
        lines = [
            f"  {each.score:.2f}  {each.label}  " + "{:.0f}, {:.0f}, {:.0f} x {:.0f}".format(*each.box)
            for each in likely
        ]
        show({"image": image, "detections": list(map(asdict, found))}, [image, *(lines or ["  nothing"])], as_json)
        if folder:
            boxes = [(f"{each.label} {each.score:.2f}", ids[each.label], each.box) for each in likely]
            folder.write(f"{stem}.boxes.jpg", jpeg.encode(box_overlay(read_picture(image, settings), boxes), 90))
            image_id = int(stem) if stem.isdecimal() else stem
            results.extend(
                {"image_id": image_id, "category_id": ids[d.label], "bbox": d.box, "score": d.score} for d in found
            )

    each_input(list(stems), answer, "image", as_json)
    if folder:
        folder.write("coco-results.json", json.dumps(results).encode())
