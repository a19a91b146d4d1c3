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
        for stored in self.ids:
            if (merged := self.name_of(stored)) != stored:
                raise UsageError(f"{stored} is a class of this store, and cannot become {merged}; use a new store")
        names = self.listed.names
        for number, given in names.items():
            self._adopt(number, self.name_of(given))
        if self.are_masks_binary and names and VOID not in names:  # white is the list's last class
            *ground, (_, white) = sorted(names.items())
            self.listed = ClassList({**dict(ground), VOID: white})
            self._adopt(VOID, self.name_of(white))

    def _adopt(self, number: int, name: str | None) -> None:
        """Give a listed class its id, or raise if the store's ids disagree. `name` is None for an ignored class."""
        # A class that had only its mask value for a name is now this one.
        is_mask_value = number == VOID or not self.are_masks_binary
        if is_mask_value and self.ids.get(str(number)) == number and name != str(number):
            self.renamed[self.ids.pop(str(number))] = name
        if name is None:
            return
        if name in self.ids and self.name_of(self.listed.names.get(self.ids[name], "")) == name:
            return  # the store and the list agree on an id for it
        # Where no pixel holds the list's id, the store's ids can take precedence.
        is_id_arbitrary = self.are_masks_binary or (self.listed.colours and not self.listed.has_ids)
        if is_id_arbitrary and (name in self.ids or number in self.ids.values()):
            self.id_of(name)
            return
        holder = next((other for other, taken in self.ids.items() if taken == number), name)
        if self.ids.setdefault(name, number) != number or holder != name:
            known = f"{holder} has id {number}" if holder != name else f"{name} has id {self.ids[name]}"
            raise UsageError(f"the class list gives {name} id {number}, but in this store {known}; use the store's ids")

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
        """Return the class id of a mask's value. Without a list it is the value itself."""
        nothing = VOID
        if self.are_masks_binary:
            nothing = 0
            value = VOID if value > VOID // 2 else 0
        if names := self.listed.names:
            if value not in names and value != nothing:
                raise BadInputError(f"it has the value {value}, which the class list lacks")
            return self.id_of(names.get(value, "void"))
        if value == nothing or not 0 <= value <= MAX_CLASS_ID:
            return None
        for name, taken in self.ids.items():
            if taken == value and name != self.name_of(str(value)):
                raise UsageError(
                    f"a mask has the value {value}, which in this store is {name}; say what it means with --classes"
                )
        return self.id_of(str(value), value)
