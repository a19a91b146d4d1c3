"""Write the analysis of a picture as files."""

from collections.abc import Iterable

import numpy as np

from flobject_scale.errors import UsageError
from flobject_scale.media import jpeg
from flobject_scale.media.drawing import objectness_overlay, objects_overlay, topic_overlay
from flobject_scale.objects.analyzer import Analysis, Analyzer
from flobject_scale.store.folder import Folder
from flobject_scale.store.tables import packed


def protect_model(folder: Folder, stems: Iterable[str], analyzer: Analyzer) -> None:
    """Raise if the result of any of these names, STEM.npz in the folder, would overwrite the model's own file."""
    if any(analyzer.file == f"{folder.uri}/{stem}.npz" for stem in stems):
        raise UsageError(f"a result would overwrite the model {analyzer.file}; give --out another folder")


def save_analysis(folder: Folder, stem: str, picture: np.ndarray, analysis: Analysis, analyzer: Analyzer) -> str:
    """Write STEM.npz, STEM.objectness.jpg, STEM.objects.jpg and STEM.topics.jpg, and return the URI of the first."""
    arrays = {name: getattr(analysis, name) for name in ("objectness", "topics", "descriptor")}
    folder.write(f"{stem}.npz", packed(arrays | {"objects": analysis.instances}))
    folder.write(f"{stem}.objectness.jpg", jpeg.encode(objectness_overlay(picture, analysis), jpeg.OVERLAY_QUALITY))
    folder.write(f"{stem}.objects.jpg", jpeg.encode(objects_overlay(picture, analysis), jpeg.OVERLAY_QUALITY))
    topics = topic_overlay(picture, analysis, analyzer.model.is_object)
    folder.write(f"{stem}.topics.jpg", jpeg.encode(topics, jpeg.OVERLAY_QUALITY))
    return f"{folder.uri}/{stem}.npz"
