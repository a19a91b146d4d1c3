"""An annotated set as the user names it: annotations, images, and the small text files that go with them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import pillow_heif

from flobject_scale.annotations.classes import Classes, read_class_list, read_synonyms
from flobject_scale.annotations.reading import ImageFinder, read_annotations
from flobject_scale.annotations.records import Annotation, Complain
from flobject_scale.errors import BadInputError, MissingError, UsageError
from flobject_scale.settings import Access
from flobject_scale.store.storage import absolute, decoded_text, storage_for

MAX_IMAGES = 200_000

pillow_heif.register_heif_opener()


@dataclass(frozen=True)
class AnnotatedSet:
    annotations: str
    images: str
    classes: str | None = None
    only: str | None = None
    synonyms: str | None = None

    def classes_from(self, known: dict[str, int], access: Access) -> Classes:
        synonyms = read_synonyms(_text(self.synonyms, access), self.synonyms) if self.synonyms else {}
        return Classes(
            dict(known), synonyms, read_class_list(_text(self.classes, access), self.classes) if self.classes else {}
        )

    def by_image(self, images: list[str], access: Access, complain: Complain) -> dict[str, Annotation]:
        """Where two files describe one image, the first is taken."""
        finder, found = ImageFinder(images), dict[str, Annotation]()
        wanted = set(self._wanted(finder, access, complain)) if self.only else None
        for annotation in read_annotations(absolute(self.annotations), access, complain):
            try:
                image = finder.find(annotation.image_names, but=annotation.origin)
            except BadInputError as error:
                if wanted is None:
                    complain(f"{annotation.origin}: {error}")
                continue
            if (wanted is None or image in wanted) and found.setdefault(image, annotation) is not annotation:
                complain(f"{annotation.origin}: {found[image].origin} already describes {image}")
        for image in sorted((wanted or set()) - found.keys()):
            complain(f"{image}: it has no annotation")
        if len(found) > MAX_IMAGES:
            raise UsageError(
                f"{len(found):,} images are annotated, and the limit is {MAX_IMAGES:,}; choose with --only"
            )
        return dict(sorted(found.items()))

    def _wanted(self, finder: ImageFinder, access: Access, complain: Complain) -> Iterator[str]:
        """A line is an image's name, or starts with one."""
        for number, line in enumerate(_text(self.only or "", access).splitlines(), 1):
            if name := line.strip(' \t,;"'):
                try:
                    yield finder.find(
                        [name, re.split(r'[,;\t"]', name)[0], name.split()[0]][:: -1 if "/" in name else 1]
                    )
                except BadInputError as error:
                    complain(f"{self.only}, line {number} ({name}): {error}")


def _text(name: str, access: Access) -> str:
    try:
        return decoded_text(storage_for(absolute(name), access).read(absolute(name)))
    except MissingError as error:
        raise UsageError(f"{error}; check the path") from None
