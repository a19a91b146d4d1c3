"""What a store cannot answer yet, and the command that would let it."""

import shlex

from flobject_scale.encoders.base import ENCODERS
from flobject_scale.labels.label_rows import current_detector
from flobject_scale.names import DEFAULT_MODEL
from flobject_scale.search.searcher import Searcher, index_command


def enabling_commands(searcher: Searcher) -> dict[str, str]:
    """Return a command for each kind of search and each other question that does not work."""
    catalogue, state, features = searcher.catalogue, searcher.state, searcher.settings.features

    def command(words: str, *, unless: object = False) -> str | None:
        return None if unless else f"flobject {words} --store {shlex.quote(searcher.folder.uri)}"

    detector = current_detector(state, features)
    found = {by: index_command(catalogue, searcher.settings, by) for by in ENCODERS}
    no_motion = command("run VIDEOS", unless=catalogue.total("moving"))
    no_labels = command("import-labels ANNOTATIONS --images DIR", unless=state.newest("labels"))
    untrained = no_labels or found[features.scene_kind] or command("index", unless=detector)
    found |= {
        "analyze": None if state.newest(f"models/{DEFAULT_MODEL}") else no_motion or command("train"),
        "motion": no_motion or found[searcher.default_by],
        "box": found["learned"],
        "groups": command("discover", unless=state.newest("groups")),
        "duplicates": command("duplicates", unless=state.newest("duplicates")),
        "parse": untrained,
        "detect": untrained
        or command("import-labels MORE --images DIR", unless=detector and detector.counts["classes"]),
    }
    return {name: words for name, words in found.items() if words}
