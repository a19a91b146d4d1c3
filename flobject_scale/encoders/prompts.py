"""From what a user types to what the model reads."""

import re
import reprlib

from flobject_scale.errors import BadInputError, UsageError

_MOST_WORDS_OF_A_NAME = 3
_DETERMINER = re.compile(r"(an?|the|some|one|two|three|four|five|many|several|\d+)\b", re.IGNORECASE)


class BadTextError(UsageError, BadInputError):
    """A text that cannot be searched for. The other queries of its batch are still answered."""

    @classmethod
    def too_long(cls, text: str, tokens: int) -> "BadTextError":
        return cls(
            f"{reprlib.repr(text)} is too long: the model reads {tokens} tokens, or about {tokens * 3 // 4} words"
        )


def prompt_for(text: str) -> str:
    """Return a description as the model should read it. It learnt from captions, so a bare name becomes one."""
    if not re.search(r"[^\W_]", text):
        raise BadTextError(f'{reprlib.repr(text)} has no word; describe what to look for, as in "a dog on a beach"')
    words = text.encode(errors="replace").decode().split()
    if len(words) <= _MOST_WORDS_OF_A_NAME:
        words.insert(0, "a photo of" if _DETERMINER.match(words[0]) else "a photo of a")
    return " ".join(words)
