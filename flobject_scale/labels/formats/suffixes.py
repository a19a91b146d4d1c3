"""Pairing masks with images by a suffix that their names share, as in `NAME_segmentation.png`."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

_LAST_WORD = re.compile(r"[\W_]+[^\W\d_][^\W_]*$")


def split_suffixes(masks: Collection[str], images: Collection[str]) -> dict[str, tuple[str, str]]:
    """Split masks' stems into an image's stem and a suffix, as `a_seg` into `a` and `_seg`. Others are left out.

    A suffix is accepted if it matches two masks or more with images. Where there is only one match in all, it is
    accepted if it ends in a word. A mask with several accepted suffixes takes the commonest: `a_1_seg` is split as
    `a_1` and `_seg` even if only the image `a` exists, and is then left out.
    """
    masks_by_suffix = Counter[str]()  # for each suffix, the masks that it pairs with an image
    for mask in masks:
        masks_by_suffix.update(suffix for stem, suffix in _splits(mask) if stem in images)
    if masks_by_suffix.total() == 1:
        accepted = {suffix for suffix in masks_by_suffix if _LAST_WORD.search(suffix)}
    else:
        accepted = {suffix for suffix, count in masks_by_suffix.items() if count > 1}

    splits = {}
    for mask in masks:
        candidates = [(stem, suffix) for stem, suffix in _splits(mask) if suffix in accepted]
        if candidates:
            # Of suffixes that are equally common, take the one that leaves the longest stem.
            stem, suffix = max(candidates, key=lambda split: (masks_by_suffix[split[1]], len(split[0])))
            if stem in images:
                splits[mask] = stem, suffix
    return splits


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
