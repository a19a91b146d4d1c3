"""The Python face of `plan` and `align`, which need no store. Each loads only the libraries that it needs."""

from __future__ import annotations

import posixpath
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from flobject_scale.arguments import PathName, PathNames, listed, require_at_least
from flobject_scale.errors import UsageError
from flobject_scale.files.storage import absolute
from flobject_scale.progress import Progress
from flobject_scale.settings import Choices, Settings, choices_from
from flobject_scale.store.folder import Folder

if TYPE_CHECKING:
    from flobject_scale.alignment.result import Alignment
    from flobject_scale.media.framing import Query
    from flobject_scale.planning.estimate import Estimate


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
    """Estimate each stage's core-hours, storage and requests, by timing `sample` videos and as many images.

    Nothing is written. `features`, `settings`, `config` and `quiet` are as for `open_store`.
    """
    from flobject_scale.planning.estimate import estimate_of
    from flobject_scale.planning.trial import try_extraction

    require_at_least(1, sample=sample)
    in_force = settings_for(config, settings, features)
    trial = try_extraction(listed(sources), listed(exclude), in_force, sample, Progress(quiet))
    return estimate_of(trial)


def align(
    first: Query,
    second: Query,
    *,
    out: PathName | None = None,
    transfer: PathNames = (),
    mirror: bool = False,
    features: str | None = None,
    settings: Choices | None = None,
    config: str | Path | None = None,
) -> Alignment:
    """Compute SIFT Flow on the first picture's pixels, so that first(p) ~ second(p + flow(p)).

    Each picture is a path, a file's bytes or a uint8 array, of any size. With `out="F.flo"`, that file is written, and
    F.warped.png, F.flow.png and F.confidence.png beside it. `transfer` names files of masks, boxes or points on the
    second picture, which are carried onto the first and written there too. `mirror` also tries the second
    picture's mirror image. The rest is as for `open_store`.
    """
    in_force = settings_for(config, settings, features, mirror)
    alignment, _ = align_and_save(first, second, out, listed(transfer), in_force)
    return alignment


def align_and_save(
    first: Query, second: Query, out: PathName | None, transfer: list[str], settings: Settings
) -> tuple[Alignment, list[str]]:
    """Do what `align` does, and also return the paths that were written. Nothing is written if an input is bad."""
    from flobject_scale.alignment.pictures import align_pictures
    from flobject_scale.export.alignment import alignment_files
    from flobject_scale.media.framing import name_of, read_picture

    if out is not None and not str(out).lower().endswith(".flo"):
        raise UsageError(f"--out {out} should name a .flo file")
    if transfer and not out:
        raise UsageError("transfer needs out; or use the alignment's own warp, points and boxes")
    folder_uri, name = posixpath.split(absolute(out)) if out else ("", "")
    first_picture = read_picture(first, settings)
    second_picture = read_picture(second, settings)
    onto_first = cache(partial(align_pictures, first_picture, second_picture, settings))
    if not out:
        return onto_first(), []

    files = dict[str, bytes]()  # by what follows F in the name
    if transfer:
        from flobject_scale.export.transfer import Alignments, Source, transferred_files

        onto_second = cache(partial(align_pictures, second_picture, first_picture, settings))
        source = Source(name_of(second), second_picture.shape, name_of(first))
        files = transferred_files(transfer, source, Alignments(onto_second, onto_first), settings.source)
    own_files = alignment_files(onto_first(), second_picture)
    if clashes := sorted(own_files.keys() & {ending.casefold() for ending in files}):
        raise UsageError(f"a transferred file would replace the alignment's own F{clashes[0]}; rename it")
    folder = Folder(folder_uri, settings.store)
    paths = []
    for ending, data in (own_files | files).items():
        ending = name[-len(".flo") :] if ending == ".flo" else ending  # in the letter case that was given
        folder.write(name[: -len(".flo")] + ending, data)
        paths.append(str(out)[: -len(".flo")] + ending)
    return onto_first(), paths


def settings_for(
    config: str | Path | None, settings: Choices | None, features: str | None, mirror: bool = False
) -> Settings:
    """Return the settings of a call that has no store. Its own options override the others."""
    options: dict[str, str | bool] = {}
    if features:
        options["features.set"] = features
    if mirror:
        options["align.mirror"] = True
    return Settings.of(choices_from(config, settings or {}, options))
