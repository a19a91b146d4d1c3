"""`flobject motion`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from flobject_scale.cli.options import AsJson, By, with_store
from flobject_scale.cli.show import distinct_stems, out_folder, show
from flobject_scale.progress import clock

if TYPE_CHECKING:
    from flobject_scale.api.store import Store

app = Typer()


@app.command()
@with_store
def motion(
    store: "Store",
    image: Annotated[str, Argument(metavar="IMAGE")],
    out: Annotated[str, Option(metavar="DIR", help="For STEM.N.flo, STEM.N.arrows.jpg and STEM.motion.mp4.")],
    k: Annotated[int, Option("-k", min=1, max=100, help="Motion fields, each from another video.")] = 5,
    by: By = None,
    as_json: AsJson = False,
) -> None:
    """Plausible motion fields for a still, and a clip that animates it."""
    from flobject_scale.export.motion import save_field

    prediction = store.motion(image, k, by=by)
    folder = out_folder(out, store.settings())
    stem = distinct_stems([image])[image]
    fields = []
    lines = []
    for number, hit in enumerate(prediction.hits):
        name = f"{stem}.{number + 1}"
        fields.append(asdict(hit) | save_field(folder, name, prediction, number))
        lines.append(f"{name}.flo and .arrows.jpg: from {hit.source} at {clock(hit.time)}, score {hit.score:.3f}")
    show({"image": image, "fields": fields, "clip": None}, lines, as_json)
