"""What a store cannot answer yet, and the command that would let it."""

import shlex

from flobject_scale.encoders.base import ENCODERS
from flobject_scale.labels.label_rows import current_detector
from flobject_scale.names import DEFAULT_MODEL
from flobject_scale.search.searcher import Searcher, index_command


def enabling_commands(searcher: Searcher) -> dict[str, str]:
    """Return, for each kind of search or other question that the store cannot answer yet, the command to run next."""
    catalogue = searcher.catalogue
    state = searcher.state
    features = searcher.settings.features

    def unless(is_done: object, words: str) -> str | None:
        """Return the command with these words, or None if what it makes is there."""
        return None if is_done else f"flobject {words} --store {shlex.quote(searcher.folder.uri)}"

    # In each chain of `or`, the first step that is missing gives the command.
    commands = {by: index_command(catalogue, searcher.settings, by) for by in ENCODERS}
    detector = current_detector(state, features)
    has_model = state.newest(f"models/{DEFAULT_MODEL}")
    for_motion = unless(catalogue.total("moving"), "run VIDEOS")
    for_labels = unless(state.newest("labels"), "import-labels ANNOTATIONS --images DIR")
    for_detector = for_labels or commands[features.scene_kind] or unless(detector, "index")
    commands |= {
        "analyze": None if has_model else for_motion or unless(has_model, "train"),
        "motion": for_motion or commands[searcher.default_by],
        "box": commands["learned"],
        "groups": unless(state.newest("groups"), "discover"),
        "duplicates": unless(state.newest("duplicates"), "duplicates"),
        "parse": for_detector,
        "detect": for_detector or unless(detector and detector.counts["classes"], "import-labels MORE --images DIR"),
    }
    return {question: command for question, command in commands.items() if command}
