"""Pairing masks with images by a suffix that their names share, as in `NAME_segmentation.png`."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

_LAST_WORD = re.compile(r"[\W_]+[^\W\d_][^\W_]*$")


def split_suffixes(masks: Collection[str], images: Collection[str]) -> dict[str, tuple[str, str]]:
    """Return the image's stem and the suffix for each mask's stem that has them.

    A suffix counts if it pairs two masks with images, or the only mask that there is. A mask that ends in several
    takes the commonest, so that `a_1_seg` is not given to `a` just because `a_1` is missing.
    """
    uses = Counter(suffix for mask in masks for stem, suffix in _splits(mask) if stem in images)
    is_alone = uses.total() == 1
    found = {}
    for mask in masks:
        shared = [
            (stem, suffix)
            for stem, suffix in _splits(mask)
            if uses[suffix] > 1 or (is_alone and uses[suffix] and _LAST_WORD.search(suffix))
        ]
        if shared:
            stem, suffix = max(shared, key=lambda split: (uses[split[1]], len(split[0])))
            if stem in images:
                found[mask] = stem, suffix
    return found


def without_shared_suffix(images: Collection[str]) -> dict[str, str]:
    """Return each stem without its last word, if all end in the same one, as in `NAME_leftImg8bit`."""
    stems = {image: _LAST_WORD.sub("", image) for image in images}
    suffixes = {image.removeprefix(stem) for image, stem in stems.items()}
    return stems if len(suffixes) == 1 else {}


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Yield each way to cut a name in two, except within a number: mask `10` is not of image `1`."""
    for place in range(1, len(name)):
        if not name[place - 1 : place + 1].isdigit():
            yield name[:place], name[place:]
