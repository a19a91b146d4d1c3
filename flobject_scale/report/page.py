"""Render the report, and keep the store's own copy up to date."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from flobject_scale.cluster.pool import one_thread
from flobject_scale.errors import DamagedStoreError, FlobjectError, UnavailableError, UsageError
from flobject_scale.files.storage import absolute, storage_for
from flobject_scale.progress import Progress, clock
from flobject_scale.settings import Choices, Features, Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.folder import REPORT, Folder
from flobject_scale.store.log import State
from flobject_scale.store.reader import Reader
from flobject_scale.upkeep.status import Status, ending_of, status_of

if TYPE_CHECKING:
    from flobject_scale.objects.analyzer import Analyzer
    from flobject_scale.report.gallery import SampledFrame

_SHOWN_FRAMES = 8
_PLOT_WIDTH = 400
_PLOT_HEIGHT = 150
_JPEG_QUALITY = 85
_PICTURES = re.compile("<!-- pictures -->.*<!-- end of pictures -->", re.DOTALL)
_KEEPING_PICTURES = ("compute",)  # commands that change nothing that the pictures show, and may take less time


def is_current(folder: Folder, state: State) -> bool:
    """Tell whether the store has a full report that was made at its latest commit."""
    head = _head(state).encode()
    with suppress(UnavailableError):
        return folder.storage.read(f"{folder.uri}/{REPORT}", 0, len(head)) == head
    return False


def write_report(store: Reader, folder: Folder, out: str | None, choices: Choices, kept_pictures: str = "") -> str:
    """Write the report, by default into the store, and return where it is.

    `kept_pictures` is HTML to use again. If the store is damaged, or a command begins or ends meanwhile, a brief page
    is written instead: the status without pictures.
    """
    uri = absolute(out) if out else f"{folder.uri}/{REPORT}"
    if not uri.lower().endswith((".html", ".htm")):
        raise UsageError(f"{out} should name an .html file")
    storage = storage_for(uri, folder.access)
    before = store.state()
    try:
        page = store.consistently(lambda catalogue: render(catalogue, choices, kept_pictures))
    except DamagedStoreError:
        storage.write(uri, store.consistently(_brief_page))  # the verdict needs only the log
        raise
    storage.write(uri, page)
    after = store.state()
    if (after.claim, after.runs) != (before.claim, before.runs):  # a command began or ended meanwhile
        storage.write(uri, store.consistently(_brief_page))
    return uri


@contextmanager
def keeping_current(
    store: Reader, folder: Folder, choices: Choices, progress: Progress, command: str
) -> Iterator[Callable[[], None]]:
    """Keep the store's report true during a batch command, which must call the yielded function before any write.

    A killed command cannot correct the page, so the page says that it has not finished until it has.
    Only `run` makes a report for a store that has none.
    """
    has_begun = False
    kept_pictures = _current_pictures(store, folder) if command in _KEEPING_PICTURES else ""

    def begin() -> None:
        """Replace the report by one that says that a command has not finished."""
        nonlocal has_begun
        gets_report = command == "run" or (command and folder.storage.find([f"{folder.uri}/{REPORT}"]))
        if gets_report:
            has_begun = True
            folder.write(REPORT, store.consistently(lambda catalogue: _brief_page(catalogue, is_beginning=True)))

    def end_briefly() -> None:
        """If no full report could be written, write the verdict without pictures."""
        with suppress(FlobjectError, OSError):  # the command's own result matters more
            if has_begun and not is_current(folder, store.state()):
                folder.write(REPORT, store.consistently(_brief_page))

    try:
        yield begin
        if has_begun:
            with suppress(FlobjectError):  # the pictures may need a model's weights, which may not be here
                progress.note(f"report: {write_report(store, folder, None, choices, kept_pictures)}")
    finally:
        end_briefly()


def _current_pictures(store: Reader, folder: Folder) -> str:
    """Return the HTML of the stored report's pictures, or "" unless that report is current."""
    if not is_current(folder, store.state()):
        return ""
    pictures = _PICTURES.search(folder.read(REPORT).decode(errors="replace"))
    return pictures[0] if pictures else ""


def render(catalogue: Catalogue, choices: Choices, kept_pictures: str = "") -> bytes:
    """Return the full report as HTML, with training curves, topics, groups of objects and sample frames."""
    if kept_pictures:
        return _page(catalogue, _head(catalogue.state), {"kept_pictures": kept_pictures})

    with one_thread():  # the products are small, and on a busy machine BLAS's threads only wait for each other
        return _page(catalogue, _head(catalogue.state), _pictures(catalogue, choices))


def _pictures(catalogue: Catalogue, choices: Choices) -> dict[str, Any]:
    """Return the report's plots and pictures, by section."""
    from flobject_scale.encoders.builtin import model_file
    from flobject_scale.objects.analyzer import stored_analyzer
    from flobject_scale.report import gallery
    from flobject_scale.report.group_gallery import cut_outs

    features = Settings.in_force(catalogue.state.settings, choices).features
    analyzer = stored_analyzer(catalogue, choices) if model_file(catalogue.state, features) else None
    frames = []
    if analyzer and analyzer.settings.features.feature_set.has_tokens:
        frames = gallery.sample_cached_frames(catalogue, analyzer)
    if not frames:
        frames = gallery.sample_frames(catalogue, _key_of_model_words(catalogue.state, features))
    return {
        "plots": _training_plots(analyzer) if analyzer else [],
        "topics": _topic_rows(analyzer, frames) if analyzer else [],
        "groups": cut_outs(catalogue),
        "frames": [(frame, gallery.panels(frame, analyzer)) for frame in gallery.varied_frames(frames, _SHOWN_FRAMES)],
    }


def _key_of_model_words(state: State, features: Features) -> str:
    """Return the key of the shards' stored words, or "" unless the model was trained on that same vocabulary."""
    from flobject_scale.encoders.builtin import Words, model_file

    model = model_file(state, features)
    words = Words.current_recipe(state, features)
    return words.key if model and words and words.files[0].path in model.inputs else ""


def _training_plots(analyzer: "Analyzer") -> list[dict[str, Any]]:
    """Return the plots of the log joint and of the held-out perplexity, where the model has recorded them."""
    model = analyzer.model
    tokens = model.word_counts.sum(axis=0).sum()
    curves = {
        "log joint, nats a token": [log_joint / tokens for log_joint in model.log_joint],
        "held-out perplexity": model.perplexity,
    }
    return [_plot(title, values) for title, values in curves.items() if values]


def _topic_rows(analyzer: "Analyzer", frames: list["SampledFrame"]) -> list[tuple]:
    """Return for each topic whether it is an object's, its share of all tokens, and a strip of its typical patches."""
    from flobject_scale.report.gallery import typical_patches

    model = analyzer.model
    tokens = model.word_counts.sum(axis=0)
    return list(zip(model.is_object, tokens / tokens.sum(), typical_patches(frames, model), strict=False))


def _brief_page(catalogue: Catalogue, *, is_beginning: bool = False) -> bytes:
    """Return the report without its pictures, which is quick to make. It never counts as current."""
    return _page(catalogue, "<!doctype html>\n", {}, is_beginning=is_beginning)


def _page(catalogue: Catalogue, head: str, pictures: dict[str, Any], *, is_beginning: bool = False) -> bytes:
    """Fill in report.html with the store's status and any pictures. `head` is the text that the file starts with."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    from flobject_scale.media import jpeg
    from flobject_scale.media.encode import data_url

    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters |= {
        "clock": clock,
        "count": "{:,}".format,
        "date": lambda seconds: datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M UTC"),
        "jpeg": lambda picture: data_url(jpeg.encode(picture, _JPEG_QUALITY), "image/jpeg"),
    }
    status = status_of(catalogue)
    facts = {
        "uri": catalogue.folder.uri,
        "status": status,
        "problems": _problems(status, is_beginning),
        "has_pictures": bool(pictures),
        "kept_pictures": "",
        "now": time.time(),
    }
    return (head + templates.get_template("report.html").render(facts | pictures)).encode(errors="replace")


def _problems(status: Status, is_beginning: bool) -> list[str]:
    """Return a sentence for each thing that is unfinished or damaged. With none, the last run finished."""
    if is_beginning or status.writer:
        return ["A command began, and has not finished. If it is no longer at work, the same command resumes it."]
    problems = [ending_of(run) for run in status.unfinished_runs]
    if status.unfinished:
        problems.append("Some videos are only partly extracted; `flobject run` on them completes them.")
    if status.damaged:
        problems.append("The store has damaged files, which `flobject run` rebuilds.")
    return problems


def _head(state: State) -> str:
    """Return the start of a full report. It names the commit, so that `is_current` need read no more."""
    return f"<!doctype html>\n<!-- as of commit {state.length} -->\n"


def _plot(title: str, values: Sequence[float]) -> dict[str, Any]:
    """Return a curve for the template: its title, its range, and its points in SVG coordinates, where y points down."""
    low = min(values)
    high = max(values)
    steps = max(len(values) - 1, 1)
    points = []
    for number, value in enumerate(values):
        x = _PLOT_WIDTH * number / steps
        y = _PLOT_HEIGHT * (high - value) / (high - low or 1)
        points.append((round(x, 1), round(y, 1)))
    return {"title": title, "low": low, "high": high, "points": points}
