"""The commands that are built on SIFT Flow."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from flobject_scale.cli.options import AsJson, By, with_settings, with_store
from flobject_scale.cli.show import distinct_stems, out_file, out_folder, show
from flobject_scale.progress import clock

if TYPE_CHECKING:
    from flobject_scale.api import Store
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
    from flobject_scale.media.drawing import flow_colours
    from flobject_scale.media.encode import encode_flo, encode_png
    from flobject_scale.media.framing import read_picture
    from flobject_scale.search.alignment import align_pictures

    folder, name = out_file(out, ".flo", settings)
    pictures = [read_picture(each, settings) for each in (first, second)]
    alignment = align_pictures(pictures[0], pictures[1], settings.align)
    folder.write(name, encode_flo(alignment.flow))
    folder.write(f"{name[:-4]}.warped.png", encode_png(alignment.warp(pictures[1])))
    folder.write(f"{name[:-4]}.flow.png", encode_png(flow_colours(alignment.flow)))
    terms = {term: getattr(alignment, term) for term in ("energy", "data", "displacement", "smoothness")}
    lines = [f"{term:<14}{value:>16,.0f}" for term, value in terms.items()]
    show({"flow": out, **terms}, [*lines, f"wrote {out}, {out[:-4]}.warped.png and {out[:-4]}.flow.png"], as_json)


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
    from flobject_scale.media import jpeg
    from flobject_scale.media.drawing import arrows
    from flobject_scale.media.encode import encode_flo, encode_mp4
    from flobject_scale.motion.synthesis import RATE

    prediction = store.motion(image, k, by=by)
    folder, stem = out_folder(out, store.settings()), distinct_stems([image])[image]
    fields, lines = [], []
    for number, hit in enumerate(prediction.hits):
        flow, name = prediction.flow(number), f"{stem}.{number + 1}"
        folder.write(f"{name}.flo", encode_flo(flow))
        folder.write(f"{name}.arrows.jpg", jpeg.encode(arrows(prediction.image, flow), 90))
        fields.append({**asdict(hit), "flow": f"{folder.uri}/{name}.flo", "arrows": f"{folder.uri}/{name}.arrows.jpg"})
        lines.append(f"{name}.flo and .arrows.jpg: from {hit.source} at {clock(hit.time)}, score {hit.score:.3f}")
    clip = None
    if (chosen := prediction.liveliest()) is None:
        store.progress.note("nothing moves on its own in these neighbours, so there is no clip; try a larger -k")
    else:
        folder.write(f"{stem}.motion.mp4", encode_mp4(prediction.clip(chosen), RATE))
        clip = f"{folder.uri}/{stem}.motion.mp4"
        lines.append(f"{stem}.motion.mp4: the moving things of {prediction.hits[chosen].source}")
    show({"image": image, "fields": fields, "clip": clip}, lines, as_json)
