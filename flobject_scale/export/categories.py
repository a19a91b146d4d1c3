"""COCO's categories for a store's groups."""

from collections.abc import Container

from flobject_scale.export.folder import Row
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.object_tables import label_of, stored_groups

_UNGROUPED = "object"


class Categories:
    """Groups that have the same name are one category, and each unnamed group is a category of its own.

    A category's id is 1 more than the number of its first group, so naming or filtering one group changes no other's
    id. What is in no group has 1, since trainers keep 0 for the background.
    """

    def __init__(self, catalogue: Catalogue) -> None:
        self._names: dict[int | None, str] = {}  # by group
        self._ids = {_UNGROUPED: 1}  # by name
        for row in stored_groups(catalogue).select(["group", "name"]).sort_by("group").to_pylist():
            name = label_of(row)
            self._names[row["group"]] = name
            self._ids.setdefault(name, row["group"] + 1)

    def name_of(self, group: int | None) -> str:
        """Return the name of a group's category."""
        return self._names.get(group, _UNGROUPED)

    def id_of(self, group: int | None) -> int:
        """Return the id of a group's category."""
        return self._ids[self.name_of(group)]

    def listed(self, ids: Container[int]) -> list[Row]:
        """Return COCO's entries for the categories that have those ids."""
        return [
            {"id": category_id, "name": name, "supercategory": _UNGROUPED}
            for name, category_id in self._ids.items()
            if category_id in ids
        ]
