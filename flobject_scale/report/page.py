"""The report's text, and keeping the store's own copy current."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from flobject_scale.errors import FlobjectError, StoreBusyError, UnavailableError, UsageError
from flobject_scale.files.storage import absolute, storage_for
from flobject_scale.progress import clock
from flobject_scale.settings import Choices, Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.folder import REPORT, Folder
from flobject_scale.store.log import State
from flobject_scale.store.reader import Reader
from flobject_scale.upkeep.status import status_of

_SHOWN_FRAMES = 8
_PLOT_WIDTH, _PLOT_HEIGHT = 400, 150


def is_current(folder: Folder, state: State) -> bool:
    with suppress(UnavailableError):
        return folder.storage.read(f"{folder.uri}/{REPORT}", 0, len(_head(state))) == _head(state).encode()
    return False


def write_report(store: Reader, folder: Folder, out: str | None, choices: Choices) -> str:
    """Write the report, by default into the store, and return where it is."""
    uri = absolute(out) if out else f"{folder.uri}/{REPORT}"
    if not uri.lower().endswith((".html", ".htm")):
        raise UsageError(f"{out} should name an .html file")
    storage_for(uri, folder.access).write(uri, store.consistently(lambda catalogue: render(catalogue, choices)))
    return uri


@contextmanager
def reporting_failure(store: Reader, folder: Folder) -> Iterator[Callable[[], None]]:
    """Keep an earlier run's report from passing for this one's. The block calls what it gets once it writes."""
    has_begun = False

    def write(verdict: str) -> None:
        with suppress(FlobjectError, OSError):  # the run's own error matters more
            folder.write(REPORT, store.consistently(lambda catalogue: _page(catalogue, "<!doctype html>\n", verdict)))

    def begin() -> None:
        nonlocal has_begun
        has_begun = True
        write("A run began, and has not finished. If it is no longer at work, the same command resumes it.")

    try:
        yield begin
    except (Exception, KeyboardInterrupt) as error:
        if has_begun and not isinstance(error, StoreBusyError):
            is_failure = isinstance(error, Exception)
            write(f"The run failed: {error}" if is_failure else "The run was interrupted. The same command resumes it.")
        raise


def render(catalogue: Catalogue, choices: Choices) -> bytes:
    from flobject_scale.encoders.builtin import Words, model_file
    from flobject_scale.objects.analyzer import stored_analyzer
    from flobject_scale.report import gallery
    from flobject_scale.report.group_gallery import cut_outs

    state, features = catalogue.state, Settings.in_force(catalogue.state.settings, choices).features
    file, words = model_file(state, features), Words.current_recipe(state, features)
    analyzer = stored_analyzer(catalogue, choices) if file else None
    words_key = words.key if file and words and words.files[0].path in file.inputs else ""
    frames = gallery.trained_frames(catalogue, analyzer) if analyzer and analyzer.settings.features.is_learned else []
    frames = frames or gallery.some_frames(catalogue, words_key)
    plots, topics = [], []
    if analyzer:
        model, tokens = analyzer.model, analyzer.model.word_counts.sum(axis=0)
        traces = {
            "log joint, nats a token": [v / tokens.sum() for v in model.log_joint],
            "held-out perplexity": model.perplexity,
        }
        plots = [_plot(title, values) for title, values in traces.items() if values]
        topics = list(zip(model.is_object, tokens / tokens.sum(), gallery.typical_patches(frames, model), strict=False))

    pictures = {
        "plots": plots,
        "topics": topics,
        "groups": cut_outs(catalogue),
        "frames": [(frame, gallery.panels(frame, analyzer)) for frame in gallery.showcase(frames, _SHOWN_FRAMES)],
    }
    return _page(catalogue, _head(state), "", pictures)


def _page(catalogue: Catalogue, head: str, verdict: str, pictures: dict[str, Any] | None = None) -> bytes:
    """Return the report. One that brings a verdict of its own is written in haste, and has no pictures."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    from flobject_scale.media import jpeg
    from flobject_scale.media.encode import data_url

    pages = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    pages.filters |= {
        "clock": clock,
        "count": "{:,}".format,
        "date": lambda seconds: datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M UTC"),
        "jpeg": lambda picture: data_url(jpeg.encode(picture, 85), "image/jpeg"),
    }
    facts = {"uri": catalogue.folder.uri, "status": status_of(catalogue), "verdict": verdict, "now": time.time()}
    return (head + pages.get_template("report.html").render(facts | (pictures or {}))).encode(errors="replace")


def _head(state: State) -> str:
    return f"<!doctype html>\n<!-- as of commit {state.length} -->\n"


def _plot(title: str, values: Sequence[float]) -> dict[str, Any]:
    low, high, steps = min(values), max(values), max(len(values) - 1, 1)
    points = [(_PLOT_WIDTH * n / steps, _PLOT_HEIGHT * (high - v) / (high - low or 1)) for n, v in enumerate(values)]
    return {"title": title, "low": low, "high": high, "points": [(round(x, 1), round(y, 1)) for x, y in points]}
