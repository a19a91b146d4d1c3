"""The commands that are built on SIFT Flow."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from flobject_scale.cli.options import AsJson, By, with_settings, with_store
from flobject_scale.cli.show import distinct_stems, out_folder, show
from flobject_scale.progress import clock

if TYPE_CHECKING:
    from flobject_scale.api.store import Store
    from flobject_scale.settings import Settings

app = Typer()


@app.command()
@with_settings
def align(
    settings: "Settings",
    first: Annotated[str, Argument(metavar="A")],
    second: Annotated[str, Argument(metavar="B")],
    out: Annotated[str, Option(metavar="F.flo", help="F.warped.png and F.flow.png are written beside it.")],
    as_json: AsJson = False,
) -> None:
    """SIFT Flow on A's pixels: A(p) ~ B(p + flow(p))."""
    from flobject_scale.api import standalone

    alignment = standalone.align(first, second, out=out, settings=settings.flat())
    terms = {term: getattr(alignment, term) for term in ("energy", "data", "displacement", "smoothness")}
    lines = [f"{term:<14}{value:>16,.0f}" for term, value in terms.items()]
    stem = out[: -len(".flo")]
    lines.append(f"wrote {out}, {stem}.warped.png and {stem}.flow.png")
    show({"flow": out, **terms}, lines, as_json)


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
    from flobject_scale.export.motion import save_clip, save_field

    prediction = store.motion(image, k, by=by)
    folder = out_folder(out, store.settings())
    stem = distinct_stems([image])[image]
    fields = []
    lines = []
    for number, hit in enumerate(prediction.hits):
        name = f"{stem}.{number + 1}"
        fields.append(asdict(hit) | save_field(folder, name, prediction, number))
        lines.append(f"{name}.flo and .arrows.jpg: from {hit.source} at {clock(hit.time)}, score {hit.score:.3f}")
    clip = None
    liveliest = prediction.liveliest()
    if liveliest is None:
        store.progress.note("nothing moves on its own in these neighbours, so there is no clip; try a larger -k")
    else:
        clip = save_clip(folder, stem, prediction, liveliest)
        lines.append(f"{stem}.motion.mp4: the moving things of {prediction.hits[liveliest].source}")
    show({"image": image, "fields": fields, "clip": clip}, lines, as_json)
