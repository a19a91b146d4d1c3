"""The everyday words that a search by text is scored against, and their vectors."""

import tomllib
from functools import cache
from importlib import resources
from itertools import chain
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
        members = chain.from_iterable(self.members.values())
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
        """Centre and scale texts' vectors, so that a picture's product with one is its margin for that text.

        A margin is the model's logit, less the picture's mean logit over the lexicon. Some pictures suit any text a
        little, and without that mean no one threshold would tell whether something is there.
        """
        return (vectors - self.vectors.mean(axis=0)) * self.scale

    def directions_of(self, words: set[str]) -> np.ndarray:
        """Return the (n, d) directions of some words, in the lexicon's order. Words that it lacks are left out."""
        rows = np.flatnonzero([word in words for word in self.words.tolist()])
        return self.direction(self.vectors[rows])

    def best_thing(self, picture: np.ndarray) -> tuple[str, float]:
        """Return the thing that fits a picture's vector best, and its margin."""
        things = set(word_lists().things)
        names = [word for word in self.words.tolist() if word in things]
        margins = self.directions_of(things) @ picture
        return names[margins.argmax()], float(margins.max())


@cache
def word_lists() -> WordLists:
    """Read the package's `lexicon.toml`, once in each process."""
    lists = tomllib.loads(resources.files(__package__).joinpath("lexicon.toml").read_text())
    members = {word: _items(text) for word, text in lists["members"].items()}
    return WordLists(_items(lists["things"]), _items(lists["scenes"]), _items(lists["families"]), members)


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]
