"""Finding annotation files, recognising their formats, and pairing them with images."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial

from flobject_scale.annotations.json_formats import read_json
from flobject_scale.annotations.records import Annotation, Complain, decode_mask
from flobject_scale.annotations.xml_formats import read_xml
from flobject_scale.errors import BadInputError, UnavailableError, UsageError
from flobject_scale.settings import Access
from flobject_scale.store.storage import Storage, decoded_text, storage_for

_MASKS = (".png", ".bmp", ".tif", ".tiff", ".pgm", ".gif")
_PICTURES = (*_MASKS, ".jpg", ".jpeg", ".webp", ".heic", ".xml", ".json")


def read_annotations(uri: str, access: Access, complain: Complain) -> Iterator[Annotation]:
    """From a file, or a folder of them. A folder without XML or JSON files holds class masks."""
    storage = storage_for(uri, access)
    files = [uri] if storage.find([uri]) else sorted(info.uri for info in storage.walk(uri))
    documents = [file for file in files if file.lower().endswith((".xml", ".json"))]
    masks = [file for file in files if file.lower().endswith(_MASKS)]
    if not (documents or masks):
        raise UsageError(f"there are no annotations at {uri}; name XML or JSON files, or class masks")
    for file in () if documents else masks:
        yield Annotation(file, [file], class_mask=lambda file=file: decode_mask(storage.read(file), classes=True))  # type: ignore[misc]
    for file in documents:
        try:
            text = decoded_text(storage.read(file))
            if text.lstrip().startswith("<"):
                yield read_xml(text, file, partial(_labelme_mask, storage, file), complain)
            else:
                yield from read_json(text, file, complain)
        except (BadInputError, UnavailableError) as error:
            complain(f"{file}: {error}")


def _labelme_mask(storage: Storage, document: str, name: str) -> bytes:
    """The web tool keeps Masks/FOLDER beside Annotations/FOLDER; exports put Masks beside the XML."""
    *above, parent, folder = ("//" + posixpath.dirname(document)).split("/")
    here, name = posixpath.dirname(document), posixpath.basename(name)
    root = "/".join(above)[2:]
    places = [
        f"{here}/Masks/{name}",
        f"{root}/Masks/{folder}/{name}",
        f"{root}/{parent}/Masks/{name}",
        f"{here}/{name}",
    ]
    for place in places:
        if storage.find([place]):
            return storage.read(place)
    raise BadInputError(f"its mask {name} is not in a Masks folder beside the annotations")


def stem_of(name: str) -> str:
    base = posixpath.basename(name.replace("\\", "/").strip()).casefold()
    return posixpath.splitext(base)[0] if base.endswith(_PICTURES) else base


class ImageFinder:
    """By stem, in any letter case. Among several with that stem, the folders' names decide, and then the extension."""

    def __init__(self, images: Iterable[str]) -> None:
        self._by_stem = defaultdict(list)
        for image in images:
            self._by_stem[stem_of(image)].append(image)

    def find(self, names: Iterable[str], *, but: str = "") -> str:
        problem = "no image has its name"
        for name in names:
            candidates = sorted(
                (_likeness(name, image), image) for image in self._by_stem.get(stem_of(name), ()) if image != but
            )
            if len(candidates) == 1 or (candidates and candidates[-1][0] > candidates[-2][0]):
                return candidates[-1][1]
            if candidates:
                problem = f"both {candidates[-2][1]} and {candidates[-1][1]} have its name"
        raise BadInputError(problem)


def _likeness(name: str, image: str) -> tuple[int, bool]:
    (own, *ours), (other, *theirs) = (path.replace("\\", "/").casefold().split("/")[::-1] for path in (name, image))
    return next(
        (n for n, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), min(len(ours), len(theirs))
    ), own == other
