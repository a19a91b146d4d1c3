"""Flobject Scale: a searchable Parquet dataset from video, and a model of objects learnt from its motion."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flobject_scale.files.limits import fit_libraries_to_limits

if TYPE_CHECKING:
    from flobject_scale import evaluate
    from flobject_scale.alignment.result import Alignment
    from flobject_scale.alignment.sift import sift_flow
    from flobject_scale.api.standalone import align, plan
    from flobject_scale.api.store import Store, open_store
    from flobject_scale.errors import FlobjectError
    from flobject_scale.flda.fit import fit_flda
    from flobject_scale.flda.model import Model
    from flobject_scale.flda.priors import Priors
    from flobject_scale.objects.analyzer import Analysis, Analyzer, load_model
    from flobject_scale.stages.columns import Frames, column
    from flobject_scale.vision.dense_sift import dense_sift
    from flobject_scale.vision.gist import gist

__all__ = [
    "Alignment",
    "Analysis",
    "Analyzer",
    "FlobjectError",
    "Frames",
    "Model",
    "Priors",
    "Store",
    "align",
    "column",
    "dense_sift",
    "evaluate",
    "fit_flda",
    "gist",
    "load_model",
    "open_store",
    "plan",
    "sift_flow",
]

fit_libraries_to_limits()

# Names are loaded on first use, because numba, OpenCV and FAISS each take longer than `flobject --help` may.
_HOMES = {
    "Alignment": "alignment.result",
    "Analysis": "objects.analyzer",
    "Analyzer": "objects.analyzer",
    "FlobjectError": "errors",
    "Frames": "stages.columns",
    "Model": "flda.model",
    "Priors": "flda.priors",
    "Store": "api.store",
    "align": "api.standalone",
    "column": "stages.columns",
    "dense_sift": "vision.dense_sift",
    "fit_flda": "flda.fit",
    "gist": "vision.gist",
    "load_model": "objects.analyzer",
    "open_store": "api.store",
    "plan": "api.standalone",
    "sift_flow": "alignment.sift",
}


def __getattr__(name: str) -> Any:
    if name == "evaluate":
        return import_module(f"{__name__}.evaluate")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
