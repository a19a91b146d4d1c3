"""The everyday words that a search by text is scored against, and their vectors."""

import tomllib
from functools import cache
from importlib import resources
from typing import NamedTuple

import numpy as np


class WordLists(NamedTuple):
    """The contents of `lexicon.toml`."""

    things: list[str]
    scenes: list[str]
    families: list[str]
    members: dict[str, list[str]]

    def words(self) -> list[str]:
        """Return each entry once, with the things first."""
        members = [member for own in self.members.values() for member in own]
        return list(dict.fromkeys([*self.things, *self.members, *members, *self.scenes]))

    def covered_by(self, word: str) -> set[str]:
        """Return a word's members, their members, and so on."""
        members = self.members.get(word, [])
        return set(members).union(*map(self.covered_by, members))


class Lexicon(NamedTuple):
    """The words under one model."""

    words: np.ndarray  # (n,) text. A lexicon of the first version names only its first vectors, those of things
    vectors: np.ndarray  # (n, d), of unit length
    scale: np.ndarray  # from the model's cosines to its logits

    def direction(self, vectors: np.ndarray) -> np.ndarray:
        """Return what a picture's vector is multiplied by for its margin: its logit, less its mean logit for these.

        Some pictures suit any text a little. Without that mean, no one threshold would tell whether something is there.
        """
        return (vectors - self.vectors.mean(axis=0)) * self.scale

    def directions_of(self, words: set[str]) -> np.ndarray:
        """Return the directions of those of some words that it has, as (n, d), in its own order."""
        return self.direction(self.vectors[np.flatnonzero([word in words for word in self.words.tolist()])])

    def best_thing(self, picture: np.ndarray) -> tuple[str, float]:
        """Return the thing that fits a picture's vector best, and its margin."""
        things = set(word_lists().things)
        names = [word for word in self.words.tolist() if word in things]
        margins = self.directions_of(things) @ picture
        return names[margins.argmax()], float(margins.max())


@cache
def word_lists() -> WordLists:
    lists = tomllib.loads(resources.files(__package__).joinpath("lexicon.toml").read_text())
    members = {word: _items(text) for word, text in lists["members"].items()}
    return WordLists(_items(lists["things"]), _items(lists["scenes"]), _items(lists["families"]), members)


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]
