"""The kinds of object that a corpus has: clusters of their embeddings, which users can name or hide."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from flobject_scale.cluster.work import Work
from flobject_scale.errors import UsageError
from flobject_scale.names import LIKELY_SCORE
from flobject_scale.settings import Features
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.label_tables import tidy
from flobject_scale.store.object_tables import GROUPS, objects_in, stored_groups
from flobject_scale.vision.tokens import unit

_LINKAGE = 0.5  # the least mean cosine between the objects of two clusters that are joined
_KINSHIP = 0.6  # the least cosine of an object with its group's centre
_LEAST_MEMBERS = 2
_MAX_NAME = 200


@dataclass(frozen=True)
class Group:
    id: int
    name: str
    hidden: bool
    objects: int
    sources: int


class Centres(NamedTuple):
    ids: list[int]
    vectors: np.ndarray

    @classmethod
    def of(cls, catalogue: Catalogue, features: Features) -> Self:
        rows = [row for row in stored_groups(catalogue).to_pylist() if row["space"] == _space(features)]
        return cls([row["group"] for row in rows], np.array([row["centre"] for row in rows], np.float32))

    def group_of(self, embedding: np.ndarray) -> int | None:
        """Return the nearest group, unless the object is like none."""
        cosines = self.vectors @ embedding if self.ids else np.zeros(1)
        return self.ids[cosines.argmax()] if cosines.max() >= _KINSHIP else None


def add_groups(work: Work, embeddings: list[np.ndarray], features: Features) -> None:
    """Make groups of the objects that fit no present one, largest first."""
    from scipy.cluster import hierarchy

    centres = Centres.of(work.catalogue, features)
    strangers = np.array([each for each in embeddings if centres.group_of(each) is None])
    if len(strangers) >= _LEAST_MEMBERS:
        clusters = hierarchy.fcluster(hierarchy.linkage(strangers, "average", "cosine"), 1 - _LINKAGE, "distance")
        large = [cluster for cluster, size in Counter(clusters).most_common() if size >= _LEAST_MEMBERS]
        rows = stored_groups(work.catalogue).to_pylist()
        new = [
            {"group": number, "name": "", "hidden": False, "space": _space(features)}
            | {"centre": unit(strangers[clusters == cluster].mean(axis=0))}
            for number, cluster in enumerate(large, len(rows) + 1)
        ]
        if new:
            _save(work, rows + new)


def list_groups(catalogue: Catalogue) -> list[Group]:
    """Return the groups that have objects, largest first."""
    members = _members(catalogue)
    groups = [
        Group(row["group"], row["name"], row["hidden"], own.total(), len(own))
        for row in stored_groups(catalogue).drop_columns("centre").to_pylist()
        if (own := members.get(row["group"]))
    ]
    return sorted(groups, key=lambda group: -group.objects)


def edit_groups(work: Work, ids: list[int], name: str | None, hidden: bool | None) -> None:
    rows = stored_groups(work.catalogue).to_pylist()
    for unknown in set(ids) - {row["group"] for row in rows}:
        raise UsageError(f"this store has no group {unknown}; `flobject groups` lists them, after `flobject discover`")
    if name and not (len(name) <= _MAX_NAME and tidy(name).isprintable()):
        raise UsageError(f"a group's name is plain text of {_MAX_NAME} letters at most")
    changes = ({} if name is None else {"name": tidy(name)}) | ({} if hidden is None else {"hidden": hidden})
    _save(work, [row | changes if row["group"] in ids else row for row in rows])


def _members(catalogue: Catalogue) -> dict[int, Counter[str]]:
    """Count each group's likely objects by source."""
    members = defaultdict[int, Counter[str]](Counter)
    for table in objects_in(catalogue, ["frame_id"], LIKELY_SCORE):
        pairs = pa.table({"group": table["group"], "source": tables.source_ids(table)}).drop_null()
        for row in pairs.group_by(["group", "source"]).aggregate([([], "count_all")]).to_pylist():
            members[row["group"]][row["source"]] += row["count_all"]
    return members


def _space(features: Features) -> str:
    return features.weights if features.is_learned else features.patches


def _save(work: Work, rows: list[dict[str, Any]]) -> None:
    data = tables.encoded(tables.table_of(rows, GROUPS), row_group=None)
    work.commit([work.outbox.put("groups", "parquet", data)], work.state.of_kind("groups"))
