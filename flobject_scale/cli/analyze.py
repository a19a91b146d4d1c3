"""The commands that use a trained model."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option, Typer

from flobject_scale.cli.options import AsJson, Images, Threshold, with_analyzer
from flobject_scale.cli.show import each_input, out_folder, show, stems_of_images
from flobject_scale.errors import UsageError

if TYPE_CHECKING:
    from flobject_scale.objects.analyzer import Analyzer

app = Typer()


@app.command()
@with_analyzer
def analyze(
    analyzer: "Analyzer",
    images: Images,
    out: Annotated[str, Option(metavar="DIR", help="For STEM.npz, STEM.objectness.jpg and STEM.topics.jpg.")],
    threshold: Threshold = None,
    norm: Annotated[Literal["none", "l1", "l2"], Option(help="Of each histogram in the descriptor.")] = "l1",
    as_json: AsJson = False,
) -> None:
    """Find what looks like an object in still pictures."""
    from flobject_scale.media import drawing, jpeg
    from flobject_scale.media.framing import read_picture
    from flobject_scale.objects.analyzer import THRESHOLD
    from flobject_scale.store.tables import packed

    folder = out_folder(out, analyzer.settings)
    stems = stems_of_images(images, analyzer.settings)
    for stem in stems.values():
        if analyzer.file == f"{folder.uri}/{stem}.npz":
            raise UsageError(f"a result would overwrite the model {analyzer.file}; give --out another folder")

    def answer(image: str) -> None:
        picture, stem = read_picture(image, analyzer.settings), stems[image]
        analysis = analyzer.analyze(picture, threshold=THRESHOLD if threshold is None else threshold, norm=norm)
        arrays = {name: getattr(analysis, name) for name in ("objectness", "topics", "descriptor")}
        folder.write(f"{stem}.npz", packed(arrays))
        folder.write(f"{stem}.objectness.jpg", jpeg.encode(drawing.objectness_overlay(picture, analysis), 90))
        topics = drawing.topic_overlay(picture, analysis, analyzer.model.is_object)
        folder.write(f"{stem}.topics.jpg", jpeg.encode(topics, 90))
        record = {"image": image, "arrays": f"{folder.uri}/{stem}.npz", "objects": list(map(asdict, analysis.objects))}
        show(record, [f"{image}: {len(analysis.objects)} objects, in {record['arrays']}"], as_json)

    each_input(list(stems), answer, "image", as_json)
