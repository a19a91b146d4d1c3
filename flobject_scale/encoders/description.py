"""How well a picture fits a description, given the other words that it might fit better."""

import re
from typing import NamedTuple, Self

import numpy as np

from flobject_scale.encoders.lexicon import Lexicon, word_lists
from flobject_scale.vision.tokens import unit

# Cosines between the directions of a description and of a word of the lexicon.
_SYNONYM = 0.8
_RELATED = 0.5
# A rival that leads by more than the slack, in logits, takes so many times the rest off a margin.
_RIVAL_SLACK = 1.0
_RIVAL_WEIGHT = 2.0
_LEAST_RIVAL = 6.0  # the margin from which a rival counts: below it, the best of dozens is ahead by chance
# A logistic curve from a margin to the chance that a frame shows what is named, fitted to Pascal VOC.
_SLOPE = 0.7
_EVEN = 7.25  # the margin at which the chance is one half
_PORTRAIT_HANDICAP = 1.0  # logits. A shot can have hundreds of small crops, and a few fit some word by chance


class Description(NamedTuple):
    """What a text is scored by. Each array is (n, d), and each row a `Lexicon.direction`."""

    directions: np.ndarray  # its own; and for a general word, such as "a bird", those of the words that it covers
    subjects: np.ndarray  # what the rivals are compared with: for "a cow in a field" the word "cow", and else the text
    rivals: np.ndarray  # the other words of the subjects' families, such as all other animals
    handicap: float = 0  # what is taken off every margin

    @classmethod
    def of(cls, text: str, vector: np.ndarray, lexicon: Lexicon) -> Self:
        """Find a text's directions, subjects and rivals in the lexicon. `vector` is the model's for the text.

        A family is a set of words that are easily confused, such as the animals. The subjects are what the text names,
        and their rivals are the rest of their families, which a picture must not fit much better.
        There are three cases: the text means one word of the lexicon, it mentions some, or it has none of them.
        """
        lists = word_lists()
        direction = lexicon.direction(vector)
        cosines = unit(lexicon.direction(lexicon.vectors[: len(lexicon.words)])) @ unit(direction)
        nearest = str(lexicon.words[cosines.argmax()])

        # The text is a word, or a synonym of one.
        meant = _word_that_is(text) or (nearest if cosines.max() >= _SYNONYM else "")
        directions = np.vstack([direction, lexicon.directions_of(lists.covered_by(meant))])
        if meant and meant not in lists.scenes:
            return cls(directions, directions, lexicon.directions_of(_family_of({meant}) - _with_members({meant})))

        # The text mentions families, or their members.
        named = _with_members({word for word in _words_in(text) if _family_of({word}) or word in lists.families})
        subjects = lexicon.directions_of(named)
        if len(subjects):
            return cls(directions, subjects, lexicon.directions_of(_family_of(named) - named))

        # The text names no family's word, so the rivals are the family of its nearest word, if that is related.
        # They include that word itself ("heron" for "a pelican"), but not the words that it covers.
        rivals = _family_of({nearest}) - lists.covered_by(nearest) if cosines.max() >= _RELATED else set()
        return cls(directions, directions, lexicon.directions_of(rivals))

    def for_portraits(self, lexicon: Lexicon) -> Self:
        """Return the description for crops that show one thing each. Every other thing is then a rival."""
        things = lexicon.directions_of(set(word_lists().things))
        return self._replace(subjects=self.directions, rivals=things, handicap=_PORTRAIT_HANDICAP)

    def margins(self, pictures: np.ndarray) -> np.ndarray:
        """Return how well each of (n, d) pictures' vectors fits the text, in logits.

        That is its score in the best direction, less a penalty if a rival word fits clearly better than the subject.
        """
        tolerated_rival_score = np.maximum(_best(pictures, self.subjects) + _RIVAL_SLACK, _LEAST_RIVAL)
        excess = (_best(pictures, self.rivals) - tolerated_rival_score).clip(0)
        return _best(pictures, self.directions) - _RIVAL_WEIGHT * excess - self.handicap


def chance_of(margins: np.ndarray) -> np.ndarray:
    """Return the chance that pictures with these margins show what is described."""
    return 1 / (1 + np.exp(_SLOPE * (_EVEN - margins)))


def _best(pictures: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return each of (n, d) pictures' highest product with any of (m, d) directions, or -inf if there are none."""
    return (pictures @ directions.T).max(axis=1, initial=-np.inf)


def _family_of(words: set[str]) -> set[str]:
    """Return all members of the families that any of the words belongs to."""
    lists = word_lists()
    families = [lists.covered_by(name) for name in lists.families]
    return set().union(*(members for members in families if members & words))


def _with_members(words: set[str]) -> set[str]:
    """Return the words together with all that they cover, as "bird" covers "heron"."""
    return words.union(*map(word_lists().covered_by, words))


def _words_in(text: str) -> set[str]:
    """Return the lexicon's words that a text has, in the singular or the plural, but not the "bear" of "teddy bear"."""
    text = text.lower()
    lists = word_lists()
    mentioned = {word for word in lists.words() if word in text and re.search(rf"\b{word}(e?s)?\b", text)}
    compounds = [word for word in mentioned if " " in word and word in lists.things]
    return mentioned - {part for compound in compounds for part in compound.split()}


def _word_that_is(text: str) -> str:
    """Return the lexicon's word that equals the whole text, ignoring an article or a plural, or "" if none does."""
    bare = re.sub(r"^(an?|the|some) ", "", " ".join(text.lower().split()))
    words = word_lists().words()
    return next((form for form in (bare, bare.removesuffix("s"), bare.removesuffix("es")) if form in words), "")
