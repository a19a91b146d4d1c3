"""A store's copy of a pretrained model's files, which spares other machines the hub."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from flobject_scale.files.disk import Disk
from flobject_scale.files.overlap import overlapped
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.log import State

WEIGHTS = "weights"
# Files are cut into parts, so that they move in parallel, and no reader or `verify` holds a whole model in memory.
PART_BYTES = 32 * 2**20
_PARTS_AT_ONCE = 8


class StoredWeights(NamedTuple):
    """All parts of one model's files in a store."""

    folder: Folder
    parts: Sequence[File]

    @property
    def digest(self) -> str:
        return self.parts[0].recipe

    def download(self, name: str, target: Path) -> None:
        """Write one of the model's files to a local path. Each part is checked against the log."""
        with Disk().writing(str(target)) as staged:

            def copy(part: File) -> None:
                with open(staged, "r+b") as file:
                    file.seek(part.counts["offset"])
                    file.write(self.folder.fetch(part))

            overlapped(copy, [part for part in self.parts if part.notes["name"] == name], _PARTS_AT_ONCE)


def stored_weights(folder: Folder, state: State) -> Iterator[StoredWeights]:
    """Yield each model of which a store has every part."""
    files = state.of_kind(WEIGHTS)
    for digest in dict.fromkeys(file.recipe for file in files):
        parts = [file for file in files if file.recipe == digest]
        if len(parts) == parts[0].counts["parts"]:
            yield StoredWeights(folder, parts)


def put_weights(outbox: Outbox, digest: str, paths: Mapping[str, Path]) -> list[File]:
    """Upload a model's local files, which are given by name, and return their parts for one commit."""
    starts = [(name, offset) for name, path in paths.items() for offset in range(0, path.stat().st_size, PART_BYTES)]

    def put(start: tuple[str, int]) -> File:
        name, offset = start
        data = Disk().read(str(paths[name]), offset, offset + PART_BYTES)
        counts = {"offset": offset, "parts": len(starts)}
        return outbox.put(WEIGHTS, "bin", data, recipe=digest, counts=counts, notes={"name": name})

    return overlapped(put, starts, _PARTS_AT_ONCE)


# A digest means the same weights everywhere, so code that has only settings can use any store that the process knows.
_offered: dict[str, StoredWeights] = {}


def offer(*models: StoredWeights) -> None:
    """Let this process copy these models from their store when it needs them."""
    _offered.update({model.digest: model for model in models})


def offered(digest: str) -> StoredWeights | None:
    """Return the copy of some weights in the store that this process last opened with them, if any."""
    return _offered.get(digest)
