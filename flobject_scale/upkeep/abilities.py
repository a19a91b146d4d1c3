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

    def command_unless(is_done: object, words: str) -> str | None:
        """Return the command line `flobject WORDS --store ...`, or None if `is_done` is true."""
        return None if is_done else f"flobject {words} --store {shlex.quote(searcher.folder.uri)}"

    # A step gives None if it is done, and otherwise its command. So a chain of `or` gives the first step still to do.
    commands = {by: index_command(catalogue, searcher.settings, by) for by in ENCODERS}
    detector = current_detector(state, features)
    has_model = state.newest(f"models/{DEFAULT_MODEL}")
    to_get_motion = command_unless(catalogue.total("moving"), "run VIDEOS")
    to_get_labels = command_unless(state.newest("labels"), "import-labels ANNOTATIONS --images DIR")
    to_get_detector = to_get_labels or commands[features.scene_kind] or command_unless(detector, "index")
    commands |= {
        "analyze": None if has_model else to_get_motion or command_unless(has_model, "train"),
        "motion": to_get_motion or commands[searcher.default_by],
        "box": commands["learned"],
        "groups": command_unless(state.newest("groups"), "discover"),
        "duplicates": command_unless(state.newest("duplicates"), "duplicates"),
        "parse": to_get_detector,
        "detect": to_get_detector
        or command_unless(detector and detector.counts["classes"], "import-labels MORE --images DIR"),
    }
    return {question: command for question, command in commands.items() if command}
