"""The report's text, and keeping the store's own copy current."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from flobject_scale.errors import DamagedStoreError, FlobjectError, UnavailableError, UsageError
from flobject_scale.files.storage import absolute, storage_for
from flobject_scale.progress import Progress, clock
from flobject_scale.settings import Choices, Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.folder import REPORT, Folder
from flobject_scale.store.log import State
from flobject_scale.store.reader import Reader
from flobject_scale.upkeep.status import Status, ending_of, status_of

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
    storage = storage_for(uri, folder.access)
    before = store.state()
    try:
        page = store.consistently(lambda catalogue: render(catalogue, choices))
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
    """Keep the store's report true while a batch command works. The block calls what it gets before it first writes.

    A killed command cannot correct the page, so the page says that it has not finished until it has.
    Only `run` makes a report for a store that has none.
    """
    has_begun = False

    def begin() -> None:
        nonlocal has_begun
        if command == "run" or (command and folder.storage.find([f"{folder.uri}/{REPORT}"])):
            has_begun = True
            folder.write(REPORT, store.consistently(lambda catalogue: _brief_page(catalogue, is_beginning=True)))

    def end_briefly() -> None:
        with suppress(FlobjectError, OSError):  # the command's own result matters more
            if has_begun and not is_current(folder, store.state()):
                folder.write(REPORT, store.consistently(_brief_page))

    try:
        yield begin
        if has_begun:
            with suppress(FlobjectError):  # its pictures may need weights that this command did not
                progress.note(f"report: {write_report(store, folder, None, choices)}")
    finally:
        end_briefly()


def render(catalogue: Catalogue, choices: Choices) -> bytes:
    from flobject_scale.encoders.builtin import Words, model_file
    from flobject_scale.objects.analyzer import stored_analyzer
    from flobject_scale.report import gallery
    from flobject_scale.report.group_gallery import cut_outs

    state, features = catalogue.state, Settings.in_force(catalogue.state.settings, choices).features
    file, words = model_file(state, features), Words.current_recipe(state, features)
    analyzer = stored_analyzer(catalogue, choices) if file else None
    words_key = words.key if file and words and words.files[0].path in file.inputs else ""
    frames = []
    if analyzer and analyzer.settings.features.feature_set.has_tokens:
        frames = gallery.trained_frames(catalogue, analyzer)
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
    return _page(catalogue, _head(state), pictures)


def _brief_page(catalogue: Catalogue, *, is_beginning: bool = False) -> bytes:
    """Return the report without its pictures, which is quick to make. It never counts as current."""
    return _page(catalogue, "<!doctype html>\n", {}, is_beginning=is_beginning)


def _page(catalogue: Catalogue, head: str, pictures: dict[str, Any], *, is_beginning: bool = False) -> bytes:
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
    status = status_of(catalogue)
    facts = {
        "uri": catalogue.folder.uri,
        "status": status,
        "problems": _problems(status, is_beginning),
        "has_pictures": bool(pictures),
        "now": time.time(),
    }
    return (head + pages.get_template("report.html").render(facts | pictures)).encode(errors="replace")


def _problems(status: Status, is_beginning: bool) -> list[str]:
    """Return a sentence for each reason why the verdict cannot be that the last run finished."""
    if is_beginning or status.writer:
        return ["A command began, and has not finished. If it is no longer at work, the same command resumes it."]
    problems = [ending_of(run) for run in status.unfinished_runs]
    if status.unfinished:
        problems.append("Some videos are only partly extracted; `flobject run` on them completes them.")
    if status.damaged:
        problems.append("The store has damaged files, which `flobject run` rebuilds.")
    return problems


def _head(state: State) -> str:
    return f"<!doctype html>\n<!-- as of commit {state.length} -->\n"


def _plot(title: str, values: Sequence[float]) -> dict[str, Any]:
    low, high, steps = min(values), max(values), max(len(values) - 1, 1)
    points = [(_PLOT_WIDTH * n / steps, _PLOT_HEIGHT * (high - v) / (high - low or 1)) for n, v in enumerate(values)]
    return {"title": title, "low": low, "high": high, "points": [(round(x, 1), round(y, 1)) for x, y in points]}
