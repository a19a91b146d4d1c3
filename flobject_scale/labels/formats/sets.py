"""An annotated set as the user names it: annotations, images, and the small text files that go with them."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import cv2
import numpy as np

from flobject_scale.errors import BadInputError, MissingError, UnavailableError, UsageError
from flobject_scale.files.storage import absolute, decoded_text, storage_for
from flobject_scale.files.whole_files import CLASS_NAMES, LIST, Limit, read_whole
from flobject_scale.labels.formats.class_lists import ClassList, read_class_list, read_synonyms
from flobject_scale.labels.formats.classes import VOID, Classes
from flobject_scale.labels.formats.pairing import ImageFinder
from flobject_scale.labels.formats.reading import read_annotations
from flobject_scale.labels.formats.records import Annotation, Complain, is_unicode
from flobject_scale.settings import Access

MAX_IMAGES = 200_000


@dataclass(frozen=True)
class AnnotatedSet:
    """The paths that a user gives for one set: its annotations and images, and up to three optional lists."""

    annotations: str
    images: str
    classes: str | None = None
    only: str | None = None
    synonyms: str | None = None

    def read(
        self, images: list[str], known: dict[str, int], access: Access, complain: Complain
    ) -> tuple[dict[str, Annotation], Classes]:
        """Return the set's annotations by image, and its classes: the store's `known` ones and those that it lists."""
        synonyms = {}
        if self.synonyms:
            synonyms = read_synonyms(_read_text(self.synonyms, CLASS_NAMES, access), self.synonyms)
        listed = ClassList()
        if self.classes:
            listed = read_class_list(_read_text(self.classes, CLASS_NAMES, access), self.classes)
        annotations = self._by_image(images, listed, access, complain)
        # Only YOLO's coordinates are relative. Its list has named the shapes by now, and must not impose its ids on the
        # store, so it is dropped.
        if any(annotation.is_relative for annotation in annotations.values()):
            listed = ClassList()
        return annotations, Classes(dict(known), synonyms, listed, _are_binary(annotations.values(), listed))

    def _by_image(
        self, images: list[str], listed: ClassList, access: Access, complain: Complain
    ) -> dict[str, Annotation]:
        """Return the annotation of each wanted image. Where two files describe one image, the first is taken."""
        finder = ImageFinder(images)
        by_image = dict[str, Annotation]()
        wanted = set(self._wanted(finder, access, complain)) if self.only else None
        annotations = read_annotations(absolute(self.annotations), access, complain, listed)
        for annotation, image in _with_images(annotations, finder):
            if isinstance(image, BadInputError):
                if wanted is None:
                    complain(f"{annotation.origin}: {image}")
            elif image in by_image:
                complain(f"{annotation.origin}: {by_image[image].origin} already describes {image}")
            elif wanted is None or image in wanted:
                by_image[image] = annotation
        for image in sorted((wanted or set()) - by_image.keys()):
            complain(f"{image}: it has no annotation")
        if len(by_image) > MAX_IMAGES:
            raise UsageError(
                f"{len(by_image):,} images are annotated, and the limit is {MAX_IMAGES:,}; choose with --only"
            )
        _drop_bad_names(by_image, complain)
        return dict(sorted(by_image.items()))

    def _wanted(self, finder: ImageFinder, access: Access, complain: Complain) -> Iterator[str]:
        """Yield the images that the `only` list names. A line is an image's name, or starts with one."""
        for number, line in enumerate(_read_text(self.only or "", LIST, access).splitlines(), 1):
            if name := line.strip(' \t,;"'):
                first_cell = re.split(r'[,;\t"]', name)[0]
                first_word = name.split()[0]
                names = [name, first_cell, first_word]
                if (
                    "/" in name
                ):  # in `images/a.jpg masks/b.png`, the whole line has the stem b, so try the first word first
                    names.reverse()
                try:
                    yield finder.find(names)
                except BadInputError as error:
                    complain(f"{self.only}, line {number} ({name}): {error}")


def _drop_bad_names(by_image: dict[str, Annotation], complain: Complain) -> None:
    """Remove the images whose names are not UTF-8. It is an error if that leaves none."""
    for image in [image for image in by_image if not is_unicode(image)]:
        del by_image[image]
        problem = f"{os.fsencode(image).decode(errors='backslashreplace')}: its name is not UTF-8; rename it"
        if not by_image:
            raise BadInputError(f"no annotation was usable; {problem}")
        complain(problem)


def _with_images(
    annotations: Iterable[Annotation], finder: ImageFinder
) -> Iterator[tuple[Annotation, str | BadInputError]]:
    """Yield each annotation with its image, or with why it has none. Class masks are paired all together."""
    masks = {}
    for annotation in annotations:
        if annotation.class_mask:
            masks[annotation.origin] = annotation
            continue
        try:
            yield annotation, finder.find(annotation.image_names, but=annotation.origin)
        except BadInputError as error:
            yield annotation, error
    for mask, image in finder.pair_masks(masks).items():
        yield masks[mask], image


def _are_binary(annotations: Iterable[Annotation], listed: ClassList) -> bool:
    """Tell whether all annotations are black and white masks. White then means an object, and not "void"."""
    has_white = False
    for annotation in annotations:
        if not annotation.class_mask:
            return False
        with suppress(BadInputError, UnavailableError):
            values = annotation.class_mask(listed.colours)
            if not _is_black_and_white(values):
                return False
            has_white |= bool((values == VOID).any())
    if not has_white or listed.colours:
        return False
    if len(listed.names.keys() - {0, VOID}) > 1 and VOID not in listed.names:
        raise UsageError(
            "the masks are black and white, and the class list has several classes; add a line like `255 car`"
        )
    return True


def _is_black_and_white(values: np.ndarray) -> bool:
    """Tell whether a mask has only 0 and 255 (`VOID`), apart from the greys that resizing leaves along its edges.

    Such greys are both dark and light, and never fill a flat area, as a class's own value would.
    """
    is_grey = (values != 0) & (values != VOID)
    if not is_grey.any():
        return True
    if values.max() != VOID or not values[is_grey].min() < VOID // 2 < values[is_grey].max():
        return False
    local_range = cv2.morphologyEx(values.astype(np.uint8), cv2.MORPH_GRADIENT, np.ones((5, 5)))  # 0 where it is flat
    return bool(local_range[is_grey].all())


def _read_text(name: str, limit: Limit, access: Access) -> str:
    uri = absolute(name)
    try:
        return decoded_text(read_whole(storage_for(uri, access).stat(uri), limit, access))
    except MissingError as error:
        raise UsageError(f"{error}; check the path") from None
