"""Class names and ids."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from flobject_scale.errors import UsageError
from flobject_scale.store.label_tables import MAX_CLASS_ID, tidy

_IGNORED = {"unlabelled", "unlabeled", "unknown", "void", "__ignore__"}


def _lines(text: str) -> Iterator[tuple[int, str]]:
    return (
        (n, line.strip())
        for n, line in enumerate(text.splitlines(), 1)
        if line.strip(" \t,;") and line.strip()[0] != "#"
    )


def read_class_list(text: str, uri: str) -> dict[int, str]:
    """Parse lines of `id name`. Lines above the first are headings, and further columns are ignored."""
    names: dict[int, str] = {}
    for number, line in _lines(text):
        if match := re.fullmatch(r'"?(\d+)"?[\s,;:=|]+"?([^,;"\t|]+?)(?:(?: +\d+){3})?\s*(?:[,;"\t|].*)?', line):
            if int(match[1]) > MAX_CLASS_ID or names.setdefault(int(match[1]), tidy(match[2])) != tidy(match[2]):
                raise UsageError(f"{uri}, line {number}: id {match[1]} is given twice, or is over {MAX_CLASS_ID}")
        elif names or re.fullmatch(r"\D+[\s,;]\d{1,3}", line):
            raise UsageError(f"{uri}, line {number}: expected an id and a name, like `3 car`")
    if not names:
        raise UsageError(f"{uri} names no class; write an id and a name on each line, like `3 car`")
    return names


def read_synonyms(text: str, uri: str) -> dict[str, str]:
    """Parse lines that each give a class and then its other names."""
    merged: dict[str, str] = {}
    for number, line in _lines(text):
        names = [name for part in re.split(r"[,;:=\t|]", line) if (name := tidy(part.strip(' "')))]
        for name in names:
            if merged.setdefault(name, names[0]) != names[0]:
                raise UsageError(f"{uri}, line {number}: {name} already means {merged[name]}")
    return merged


@dataclass
class Classes:
    """The store's classes, growing as annotations are read."""

    ids: dict[str, int]
    synonyms: Mapping[str, str] = field(default_factory=dict)
    listed: dict[int, str] = field(default_factory=dict)  # what the values of class masks mean, if that was given

    def __post_init__(self) -> None:
        for stored in self.ids:
            if (merged := self.name_of(stored)) != stored:
                raise UsageError(f"{stored} is a class of this store, and cannot become {merged}; use a new store")
        for number, given in self.listed.items():
            name = self.name_of(given)
            is_merged = name in self.ids and self.name_of(self.listed.get(self.ids[name], "")) == name
            if name is None or is_merged:
                continue
            holder = next((other for other, taken in self.ids.items() if taken == number), name)
            if self.ids.setdefault(name, number) != number or holder != name:
                known = f"{holder} has id {number}" if holder != name else f"{name} has id {self.ids[name]}"
                raise UsageError(
                    f"the class list gives {name} id {number}, but in this store {known}; use the store's ids"
                )

    def name_of(self, given: str) -> str | None:
        """Return the class that a given name means, or None if it is ignored."""
        name = self.synonyms.get(tidy(given), tidy(given))
        return None if not name or name in _IGNORED else name

    def id_of(self, given: str, preferred: int | None = None) -> int | None:
        name = self.name_of(given)
        if name is not None and name not in self.ids:
            taken = {*self.ids.values(), *self.listed}
            is_free = preferred is not None and preferred <= MAX_CLASS_ID and preferred not in taken
            self.ids[name] = (
                preferred if preferred is not None and is_free else min(set(range(1, len(taken) + 2)) - taken)
            )
        return None if name is None else self.ids[name]

    def id_of_value(self, value: int) -> int | None:
        """Return the class id of a mask's value. Without a list it is the value itself, and 255 is void."""
        if self.listed:
            if value not in self.listed and value != 255:
                raise ValueError(f"it has the value {value}, which the class list lacks")
            return self.id_of(self.listed.get(value, "void"))
        for name, taken in self.ids.items():
            if taken == value and name != self.name_of(str(value)):
                raise UsageError(
                    f"a mask has the value {value}, which in this store is {name}; say what it means with --classes"
                )
        return None if value == 255 or not 0 <= value <= MAX_CLASS_ID else self.id_of(str(value), value)
