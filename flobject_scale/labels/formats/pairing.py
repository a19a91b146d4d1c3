"""Finding the image that an annotation is of."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import takewhile
from unicodedata import normalize
from urllib.parse import unquote

from flobject_scale.errors import BadInputError
from flobject_scale.labels.formats.suffixes import split_suffixes, without_shared_suffix

_SUFFIX = re.compile(r"\.(png|bmp|tiff?|pgm|gif|jpe?g|webp|heic|avif|xml|json|txt)$")
_ADDITIONS = re.compile(r"^[0-9a-f]{8}(-|__)|[_.-](mask|label|seg|gt)$")  # Label Studio's before a name; a mask's after


def stem_of(name: str) -> str:
    return _SUFFIX.sub("", posixpath.basename(_plain(name)))


def _plain(path: str) -> str:
    """macOS keeps accents apart from their letters."""
    return normalize("NFC", path).replace("\\", "/").strip().casefold()


def _readings(names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each name with its stem: first as it is, and then without what tools do to it."""
    yield from ((name, stem_of(name)) for name in names)
    for name in names:
        for stem in (stem_of(name), stem_of(unquote(name))):
            yield from ((name, each) for each in (stem, _ADDITIONS.sub("", stem, count=1), _ADDITIONS.sub("", stem)))


class ImageFinder:
    """Finds an annotation's image by stem, in any letter case. Among several with that stem, the folders decide."""

    def __init__(self, images: Iterable[str]) -> None:
        self._by_stem = defaultdict(list)
        for image in images:
            self._by_stem[stem_of(image)].append(image)

    def find(self, names: Sequence[str], *, but: str = "") -> str:
        return self._best(_readings(names), but)

    def pair_masks(self, masks: Collection[str]) -> dict[str, str | BadInputError]:
        """Return each mask's image, or why it has none. Files that turn out to be images are left out.

        Masks that no image is named like are tried without a suffix that they share, for the images that are left.
        """
        paired = {mask: self._image_or_error(_readings([mask]), mask) for mask in masks}
        unpaired = [mask for mask in masks if not isinstance(paired[mask], str)]
        taken = {stem_of(image) for image in paired.values() if isinstance(image, str)}
        stems = {stem: stem for stem in self._by_stem}
        others = {stem for stem, images in self._by_stem.items() if any(image not in paired for image in images)}
        stems |= {short: stem for stem, short in without_shared_suffix(others).items()}
        splits = split_suffixes({stem_of(mask) for mask in unpaired}, stems)
        suffixes = defaultdict(set)
        for stem, suffix in splits.values():
            suffixes[stems[stem]].add(suffix)
        for mask in unpaired:
            if stem_of(mask) not in splits or (stem := stems[splits[stem_of(mask)][0]]) in taken:
                continue
            if len(suffixes[stem]) == 1:
                paired[mask] = self._image_or_error([(mask, stem)], mask)
            else:
                kinds = ", ".join(sorted(suffixes[stem]))
                paired[mask] = BadInputError(f"its image has several masks ({kinds}); give a folder with one kind")
        images = {image for image in paired.values() if isinstance(image, str)}
        return {mask: image for mask, image in paired.items() if isinstance(image, str) or mask not in images}

    def _image_or_error(self, readings: Iterable[tuple[str, str]], mask: str) -> str | BadInputError:
        try:
            return self._best(readings, mask)
        except BadInputError as error:
            return error

    def _best(self, readings: Iterable[tuple[str, str]], but: str) -> str:
        problem = "no image has its name"
        for name, stem in readings:
            candidates = sorted(
                (_likeness(name, image, is_own_path=name == but), image)
                for image in self._by_stem.get(stem, ())
                if image != but
            )
            if len(candidates) == 1 or (candidates and candidates[-1][0] > candidates[-2][0]):
                return candidates[-1][1]
            if candidates:
                problem = f"both {candidates[-2][1]} and {candidates[-1][1]} have its name"
        raise BadInputError(problem)


def _likeness(name: str, image: str, *, is_own_path: bool) -> tuple[int, int]:
    """Score a match by the folders shared from the end. Then, for a name that a file states, by extension; and for an
    annotation's own path, how much of its start they share."""
    ours, theirs = (_plain(path).split("/") for path in (name, image))
    (own, *above), (other, *others) = ours[::-1], theirs[::-1]
    above = ["images" if folder == "labels" else folder for folder in above]  # YOLO's train/labels and train/images
    return _shared(above, others), _shared(ours, theirs) if is_own_path else own == other


def _shared(first: Sequence[str], second: Sequence[str]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))
