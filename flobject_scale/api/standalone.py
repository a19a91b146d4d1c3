"""The Python face of `plan` and `align`, which need no store. Each loads only the libraries that it needs."""

from __future__ import annotations

import posixpath
from pathlib import Path
from typing import TYPE_CHECKING

from flobject_scale.arguments import PathName, PathNames, listed, require_at_least
from flobject_scale.errors import UsageError
from flobject_scale.files.storage import absolute
from flobject_scale.progress import Progress
from flobject_scale.settings import Choices, Settings, choices_from
from flobject_scale.store.folder import Folder

if TYPE_CHECKING:
    from flobject_scale.alignment.sift import Alignment
    from flobject_scale.ingest.estimate import Estimate
    from flobject_scale.media.framing import Query


def plan(
    sources: PathNames,
    *,
    exclude: PathNames = (),
    sample: int = 8,
    features: str | None = None,
    settings: Choices | None = None,
    config: str | Path | None = None,
    quiet: bool = False,
) -> Estimate:
    """Estimate a run's frames, core-hours and storage, by timing `sample` videos and as many images.

    Nothing is written. `features`, `settings`, `config` and `quiet` are as for `open_store`.
    """
    from flobject_scale import pipeline
    from flobject_scale.ingest.trial import try_extraction

    require_at_least(1, sample=sample)
    in_force = Settings.of(choices_from(config, settings or {}, {"features.set": features} if features else {}))
    trial = try_extraction(listed(sources), listed(exclude), in_force, sample, Progress(quiet))
    return pipeline.plan(trial)


def align(
    first: Query,
    second: Query,
    *,
    out: PathName | None = None,
    settings: Choices | None = None,
    config: str | Path | None = None,
) -> Alignment:
    """Compute SIFT Flow on the first picture's pixels, so that first(p) ~ second(p + flow(p)).

    Each picture is a path, a file's bytes or a uint8 array, of any size. With `out="F.flo"`, that file is written, and
    F.warped.png and F.flow.png beside it. `settings` and `config` are as for `open_store`.
    """
    from flobject_scale.alignment.pictures import align_pictures
    from flobject_scale.export.hits import save_alignment
    from flobject_scale.media.framing import read_picture

    in_force = Settings.of(choices_from(config, settings or {}))
    if out is not None and not str(out).lower().endswith(".flo"):
        raise UsageError(f"--out {out} should name a .flo file")
    folder_uri, name = posixpath.split(absolute(out)) if out else ("", "")
    first_picture = read_picture(first, in_force)
    second_picture = read_picture(second, in_force)
    alignment = align_pictures(first_picture, second_picture, in_force.align)
    if out:
        save_alignment(Folder(folder_uri, in_force.store), name, alignment, second_picture)
    return alignment
