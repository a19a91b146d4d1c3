"""The commands that use a trained model."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option, Typer

from flobject_scale.cli.options import AsJson, Images, Threshold, with_analyzer
from flobject_scale.cli.show import for_each_input, out_folder, show, stems_of_images

if TYPE_CHECKING:
    from flobject_scale.objects.analyzer import Analyzer

app = Typer()


@app.command()
@with_analyzer
def analyze(
    analyzer: "Analyzer",
    images: Images,
    out: Annotated[str, Option(metavar="DIR", help="For STEM.npz, and pictures of objects, objectness and topics.")],
    threshold: Threshold = None,
    norm: Annotated[Literal["none", "l1", "l2"], Option(help="Of each histogram in the descriptor.")] = "l1",
    as_json: AsJson = False,
) -> None:
    """Find the objects in still pictures, with their masks and boxes."""
    from flobject_scale.export.analyses import protect_model, save_analysis
    from flobject_scale.media.framing import read_picture
    from flobject_scale.objects.segmentation import THRESHOLD

    folder = out_folder(out, analyzer.settings)
    stems = stems_of_images(images, analyzer.settings)
    protect_model(folder, stems.values(), analyzer)

    def answer(image: str) -> None:
        picture = read_picture(image, analyzer.settings)
        analysis = analyzer.analyze(picture, threshold=THRESHOLD if threshold is None else threshold, norm=norm)
        arrays = save_analysis(folder, stems[image], picture, analysis, analyzer)
        record = {"image": image, "arrays": arrays, "objects": list(map(asdict, analysis.objects))}
        noun = "object" if len(analysis.objects) == 1 else "objects"
        show(record, [f"{image}: {len(analysis.objects)} {noun}, in {arrays}"], as_json)

    for_each_input(list(stems), answer, "image", as_json)
