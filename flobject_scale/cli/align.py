"""`flobject align`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from flobject_scale.cli.options import AsJson, FeatureSet, with_settings
from flobject_scale.cli.show import show

if TYPE_CHECKING:
    from flobject_scale.settings import Settings

app = Typer()


@app.command()
@with_settings
def align(
    settings: "Settings",
    first: Annotated[str, Argument(metavar="A")],
    second: Annotated[str, Argument(metavar="B")],
    out: Annotated[str, Option(metavar="F.flo", help="F.warped.png, F.flow.png and F.confidence.png go beside it.")],
    transfer: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="A mask, boxes or points on B, to carry onto A; may be repeated."),
    ] = None,
    mirror: Annotated[bool, Option("--mirror", help="Also try B's mirror image, and keep the better fit.")] = False,
    features: FeatureSet = None,
    as_json: AsJson = False,
) -> None:
    """Match each pixel of A to a pixel of B, by SIFT Flow: A(p) ~ B(p + flow(p))."""
    from flobject_scale.api.standalone import align_and_save, settings_for

    in_force = settings_for(None, settings.flat(), features, mirror)
    alignment, paths = align_and_save(first, second, out, transfer or [], in_force)
    terms = {term: getattr(alignment, term) for term in ("energy", "data", "displacement", "smoothness")}
    confidence = round(float(alignment.confidence.mean()), 3)
    lines = [f"{term:<14}{value:>16,.0f}" for term, value in terms.items()]
    lines.append(f"{'confidence':<14}{confidence:>16.2f}")
    if alignment.mirrored:
        lines.append(f"{second} fits as its mirror image")
    lines.append(f"wrote {', '.join(paths)}")
    result = {"flow": out, **terms, "confidence": confidence, "mirrored": alignment.mirrored, "files": paths}
    show(result, lines, as_json)
