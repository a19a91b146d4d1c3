"""Class names and ids."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from flobject_scale.errors import BadInputError, UsageError
from flobject_scale.labels.formats.class_lists import ClassList
from flobject_scale.store.label_tables import MAX_CLASS_ID, normal_name

VOID = 255  # in a mask that has other classes
_IGNORED = {"unlabelled", "unlabeled", "unknown", "void", "__ignore__"}


@dataclass
class Classes:
    """The store's classes, growing as annotations are read."""

    ids: dict[str, int]
    synonyms: Mapping[str, str] = field(default_factory=dict)
    listed: ClassList = field(default_factory=ClassList)  # what the values of class masks mean, if that was given
    are_masks_binary: bool = False  # all are black and white
    renamed: dict[int, str | None] = field(default_factory=dict, init=False)  # by id; None if it is now ignored

    def __post_init__(self) -> None:
        """Check that the synonyms rename none of the store's classes, and add the classes of the class list."""
        for stored in self.ids:
            merged = self.name_of(stored)
            if merged != stored:
                raise UsageError(f"{stored} is a class of this store, and cannot become {merged}; use a new store")
        names = self.listed.names
        for listed_id, given in names.items():
            self._add_listed(listed_id, self.name_of(given))
        # In black and white masks, white is `VOID`, 255. Unless the list names that value, it is the list's last class.
        if self.are_masks_binary and names and VOID not in names:
            *others, (_, white_name) = sorted(names.items())
            self.listed = ClassList(dict(others) | {VOID: white_name})
            self._add_listed(VOID, self.name_of(white_name))

    def names_by_id(self) -> dict[int, str]:
        return {class_id: name for name, class_id in self.ids.items()}

    def _add_listed(self, listed_id: int, name: str | None) -> None:
        """Add a class with the id that the list gives it, or raise if the store's ids disagree.

        `name` is None for a class that is ignored.
        """
        # Masks that were imported without a list made classes named like "3". The list now says what those are.
        is_mask_value = listed_id == VOID or not self.are_masks_binary
        number_name = str(listed_id)
        if is_mask_value and self.ids.get(number_name) == listed_id and name != number_name:
            del self.ids[number_name]
            self.renamed[listed_id] = name
        if name is None:
            return
        if name in self.ids:
            listed_at_stored_id = self.name_of(self.listed.names.get(self.ids[name], ""))
            if listed_at_stored_id == name:
                return  # the list agrees with the store, though it may give this class further ids

        # Masks in colours, or in black and white, do not hold the list's ids. The store's can then take precedence.
        is_id_arbitrary = self.are_masks_binary or (self.listed.colours and not self.listed.has_ids)
        if is_id_arbitrary and (name in self.ids or listed_id in self.ids.values()):
            self.id_of(name)  # adds it with a free id, if it is new
            return

        holder = next((other for other, class_id in self.ids.items() if class_id == listed_id), name)
        if holder != name:
            conflict = f"{holder} has id {listed_id}"
        elif self.ids.get(name, listed_id) != listed_id:
            conflict = f"{name} has id {self.ids[name]}"
        else:
            self.ids[name] = listed_id
            return
        raise UsageError(
            f"the class list gives {name} id {listed_id}, but in this store {conflict}; use the store's ids"
        )

    def name_of(self, given: str) -> str | None:
        """Return the class that a given name means, or None if it is ignored."""
        name = self.synonyms.get(normal_name(given), normal_name(given))
        return None if not name or name in _IGNORED else name

    def id_of(self, given: str, preferred: int | None = None) -> int | None:
        """Return a name's class id, or None if it is ignored. A new class gets `preferred`, or the lowest free id."""
        name = self.name_of(given)
        if name is None:
            return None
        if name not in self.ids:
            taken = {*self.ids.values(), *self.listed.names}
            if preferred is not None and preferred <= MAX_CLASS_ID and preferred not in taken:
                self.ids[name] = preferred
            else:
                self.ids[name] = min(set(range(1, len(taken) + 2)) - taken)
        return self.ids[name]

    def id_of_value(self, value: int) -> int | None:
        """Return the class id of a value in a mask, or None if it means no class.

        The class list says what a value means. Without a list, the value is both a class's id and its name.
        """
        empty_value = VOID
        if self.are_masks_binary:
            empty_value = 0
            value = VOID if value > VOID // 2 else 0  # a grey goes to white, which is `VOID`, or to black
        names = self.listed.names
        if names:
            if value not in names and value != empty_value:
                raise BadInputError(f"it has the value {value}, which the class list lacks")
            return self.id_of(names.get(value, "void"))
        if value == empty_value or not 0 <= value <= MAX_CLASS_ID:
            return None
        for name, class_id in self.ids.items():
            if class_id == value and name != self.name_of(str(value)):
                raise UsageError(
                    f"a mask has the value {value}, which in this store is {name}; say what it means with --classes"
                )
        return self.id_of(str(value), preferred=value)
