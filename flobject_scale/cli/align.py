"""The commands that are built on SIFT Flow."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from flobject_scale.cli.options import AsJson, with_settings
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
