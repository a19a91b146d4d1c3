"""What a store can answer, and the command that would let it answer the rest."""

import shlex

from flobject_scale.encoders.spaces import Space, current_space
from flobject_scale.names import DEFAULT_MODEL, SEARCH_KINDS
from flobject_scale.search.shard import ShardFiles
from flobject_scale.settings import Settings
from flobject_scale.store.folder import Folder
from flobject_scale.store.label_tables import current_detector
from flobject_scale.store.log import State


def index_cure(folder: Folder, state: State, by: str, space: Space | None) -> str | None:
    """None if it can be searched that way. `space` is the `current_space` of that kind."""
    if space and {shard.rows.recipe for shard in ShardFiles.all_in(state, by)} == {space.recipe}:
        return None
    changes_over = by == "learned" and not Settings.of(state.settings).features.is_learned
    words = f"index --by {by}" if state.total("frames", "usable") else "run SOURCE"
    return _command(folder, words + " --features learned" * changes_over)


def cures(folder: Folder, state: State) -> dict[str, str | None]:
    """For each kind of search and each other question: None if it works, or else a command."""
    features = Settings.of(state.settings).features
    detector = current_detector(state, features)
    found = {by: index_cure(folder, state, by, current_space(folder, state, by)) for by in SEARCH_KINDS}
    no_motion = None if state.total("frames", "moving") else _command(folder, "run VIDEOS")
    no_labels = None if state.newest("labels") else _command(folder, "import-labels ANNOTATIONS --images DIR")
    untrained = no_labels or found[features.scene_kind] or (None if detector else _command(folder, "index"))
    no_boxes = None if detector and detector.counts["classes"] else _command(folder, "import-labels MORE --images DIR")
    return found | {
        "analyze": None if state.newest(f"models/{DEFAULT_MODEL}") else no_motion or _command(folder, "train"),
        "motion": no_motion or found[features.scene_kind],
        "parse": untrained,
        "detect": untrained or no_boxes,
    }


def _command(folder: Folder, words: str) -> str:
    return f"flobject {words} --store {shlex.quote(folder.uri)}"
