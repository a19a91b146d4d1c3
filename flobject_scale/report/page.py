"""The report's text, and keeping the store's own copy current."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from flobject_scale.errors import UnavailableError
from flobject_scale.names import DEFAULT_MODEL
from flobject_scale.progress import clock
from flobject_scale.settings import Choices, Settings
from flobject_scale.store.folder import REPORT, Folder
from flobject_scale.store.log import State
from flobject_scale.upkeep.status import status_of

_SHOWN_FRAMES = 8
_PLOT_WIDTH, _PLOT_HEIGHT = 400, 150


def is_current(folder: Folder, state: State) -> bool:
    with suppress(UnavailableError):
        return folder.storage.read(f"{folder.uri}/{REPORT}", 0, len(_head(state))) == _head(state).encode()
    return False


def render(folder: Folder, state: State, choices: Choices) -> bytes:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    from flobject_scale.encoders.spaces import feature_id
    from flobject_scale.media import jpeg
    from flobject_scale.media.encode import data_url
    from flobject_scale.objects.analyzer import Analyzer
    from flobject_scale.report import gallery

    settings, file = Settings.in_force(state.settings, choices), state.newest(f"models/{DEFAULT_MODEL}")
    analyzer = Analyzer.from_bytes(folder.fetch(file), choices).beside(settings) if file else None
    vocabulary = state.files.get(file.inputs[0]) if file else None
    frames = gallery.some_frames(folder, state, feature_id(vocabulary) if vocabulary else "")
    plots, topics = [], []
    if analyzer:
        model, tokens = analyzer.model, analyzer.model.word_counts.sum(axis=0)
        traces = {
            "log joint, nats a token": [v / tokens.sum() for v in model.log_joint],
            "held-out perplexity": model.perplexity,
        }
        plots = [_plot(title, values) for title, values in traces.items() if values]
        topics = list(zip(model.is_object, tokens / tokens.sum(), gallery.typical_patches(frames, model), strict=False))

    pages = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    pages.filters |= {
        "clock": clock,
        "count": "{:,}".format,
        "date": lambda seconds: datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M UTC"),
        "jpeg": lambda picture: data_url(jpeg.encode(picture, 85), "image/jpeg"),
    }
    text = pages.get_template("report.html").render(
        uri=folder.uri,
        status=status_of(folder, state),
        plots=plots,
        topics=topics,
        frames=[(frame, gallery.panels(frame, analyzer)) for frame in gallery.showcase(frames, _SHOWN_FRAMES)],
    )
    return (_head(state) + text).encode(errors="replace")


def _head(state: State) -> str:
    return f"<!doctype html>\n<!-- as of commit {state.length} -->\n"


def _plot(title: str, values: Sequence[float]) -> dict[str, Any]:
    low, high, steps = min(values), max(values), max(len(values) - 1, 1)
    points = [(_PLOT_WIDTH * n / steps, _PLOT_HEIGHT * (high - v) / (high - low or 1)) for n, v in enumerate(values)]
    return {"title": title, "low": low, "high": high, "points": [(round(x, 1), round(y, 1)) for x, y in points]}
