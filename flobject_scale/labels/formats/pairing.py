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
    """Return a path's file name without its extension, in the form in which names are compared."""
    return _SUFFIX.sub("", posixpath.basename(_normalised(name)))


def _normalised(path: str) -> str:
    """Unify a path's letter case, slashes and accents. macOS keeps accents apart from their letters."""
    return normalize("NFC", path).replace("\\", "/").strip().casefold()


def _stems_to_try(names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each name with the stems to try: first its own, and then without URL escapes and what tools add to it."""
    for name in names:
        yield name, stem_of(name)
    for name in names:
        for stem in (stem_of(name), stem_of(unquote(name))):
            yield name, stem
            yield name, _ADDITIONS.sub("", stem, count=1)
            yield name, _ADDITIONS.sub("", stem)


class ImageFinder:
    """Finds an annotation's image by stem, in any letter case. Among several with that stem, the folders decide."""

    def __init__(self, images: Iterable[str]) -> None:
        self._by_stem = defaultdict(list)
        for image in images:
            self._by_stem[stem_of(image)].append(image)

    def find(self, names: Sequence[str], *, but: str = "") -> str:
        """Return the image that the first usable name means, or raise why there is none.

        `but` is the annotation's own path, which is never its image.
        """
        return self._best(_stems_to_try(names), but)

    def pair_masks(self, masks: Collection[str]) -> dict[str, str | BadInputError]:
        """Return each mask's image, or why it has none. A file that turns out to be another mask's image is left out.

        A mask is first matched by its own name. The rest are then matched without a suffix such as `_seg`.
        """
        paired = {mask: self._image_or_error(_stems_to_try([mask]), mask) for mask in masks}
        paired |= self._pair_by_suffix(paired)
        images = {image for image in paired.values() if isinstance(image, str)}
        return {mask: image for mask, image in paired.items() if isinstance(image, str) or mask not in images}

    def _pair_by_suffix(self, paired: dict[str, str | BadInputError]) -> dict[str, str | BadInputError]:
        """Pair the masks that have no image yet, where a mask is named like a free image plus a suffix.

        `paired` has each mask's image so far, or why it has none. Only the masks whose answer changes are returned.
        """
        unpaired = [mask for mask, image in paired.items() if not isinstance(image, str)]
        stems_with_masks = {stem_of(image) for image in paired.values() if isinstance(image, str)}
        # `full_stems` maps each start that a mask's name may have to an image's stem. If all images end in one suffix,
        # the start may lack it: the mask `a_gtFine` belongs to the image `a_leftImg8bit`.
        full_stems = {stem: stem for stem in self._by_stem}
        image_stems = {stem for stem, files in self._by_stem.items() if any(file not in paired for file in files)}
        full_stems |= {short: stem for stem, short in without_shared_suffix(image_stems).items()}
        splits = split_suffixes({stem_of(mask) for mask in unpaired}, full_stems)
        suffixes = defaultdict(set)  # of its masks, by each image's stem
        for start, suffix in splits.values():
            suffixes[full_stems[start]].add(suffix)

        answers: dict[str, str | BadInputError] = {}
        for mask in unpaired:
            if stem_of(mask) not in splits:
                continue
            start, _ = splits[stem_of(mask)]
            stem = full_stems[start]
            if stem in stems_with_masks:
                continue
            if len(suffixes[stem]) == 1:
                answers[mask] = self._image_or_error([(mask, stem)], mask)
            else:
                kinds = ", ".join(sorted(suffixes[stem]))
                answers[mask] = BadInputError(f"its image has several masks ({kinds}); give a folder with one kind")
        return answers

    def _image_or_error(self, named_stems: Iterable[tuple[str, str]], mask: str) -> str | BadInputError:
        try:
            return self._best(named_stems, mask)
        except BadInputError as error:
            return error

    def _best(self, named_stems: Iterable[tuple[str, str]], own_path: str) -> str:
        """Return an image for the first (name, stem) that gives one, or raise why none does.

        Of several images with the stem, it is the one whose path best fits the name. If two fit equally, the next name
        is tried. The annotation's `own_path` is never chosen.
        """
        problem = "no image has its name"
        for name, stem in named_stems:
            images = [image for image in self._by_stem.get(stem, ()) if image != own_path]
            if len(images) == 1:
                return images[0]
            if images:
                ranked = sorted(
                    (_path_similarity(name, image, is_own_path=name == own_path), image) for image in images
                )
                (second_score, second), (best_score, best) = ranked[-2:]
                if best_score > second_score:
                    return best
                problem = f"both {second} and {best} have its name"
        raise BadInputError(problem)


def _path_similarity(name: str, image: str, *, is_own_path: bool) -> tuple[int, int]:
    """Score how well an image's path fits a name: by the number of innermost folders that they share, then a tie-break.

    If the name is the annotation's own path, the tie-break is the number of outermost folders that they share. If it is
    a name that the annotation states, it is whether the two file names are equal, extension and all.
    """
    name_parts = _normalised(name).split("/")
    image_parts = _normalised(image).split("/")
    # YOLO keeps train/labels beside train/images.
    name_folders = ["images" if folder == "labels" else folder for folder in name_parts[:-1]]
    shared_folders = _common_prefix_length(name_folders[::-1], image_parts[:-1][::-1])
    if is_own_path:
        return shared_folders, _common_prefix_length(name_parts, image_parts)
    return shared_folders, name_parts[-1] == image_parts[-1]


def _common_prefix_length(first: Sequence[str], second: Sequence[str]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))
