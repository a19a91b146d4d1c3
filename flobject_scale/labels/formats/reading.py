"""Finding annotation files, recognising their formats, and pairing them with images."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import takewhile

import numpy as np

from flobject_scale.errors import BadInputError, UnavailableError, UsageError
from flobject_scale.files.storage import Info, decoded_text, storage_for
from flobject_scale.files.whole_files import ANNOTATIONS, TooLargeError, read_whole
from flobject_scale.labels.formats.json_formats import read_json
from flobject_scale.labels.formats.records import Annotation, Complain
from flobject_scale.labels.formats.xml_formats import read_xml
from flobject_scale.media.images import decode_class_mask
from flobject_scale.settings import Access

_MASKS = (".png", ".bmp", ".tif", ".tiff", ".pgm", ".gif")
_PICTURES = (*_MASKS, ".jpg", ".jpeg", ".webp", ".heic", ".xml", ".json")


def read_annotations(uri: str, access: Access, complain: Complain) -> Iterator[Annotation]:
    """Yield the annotations in a file or a folder. A folder without XML or JSON files holds class masks."""
    storage = storage_for(uri, access)
    files = list(storage.find([uri]).values()) or sorted(storage.walk(uri))
    documents = [file for file in files if file.uri.lower().endswith((".xml", ".json"))]
    masks = [file for file in files if file.uri.lower().endswith(_MASKS)]
    if not (documents or masks):
        raise UsageError(f"there are no annotations at {uri}; name XML or JSON files, or class masks")
    understood = 0
    for file in documents:
        try:
            text = decoded_text(read_whole(file, ANNOTATIONS, access))
            if text.lstrip().startswith("<"):
                yield read_xml(text, file.uri, partial(_labelme_mask, access, file.uri), complain)
            else:
                yield from read_json(text, file.uri, complain)
            understood += 1
        except (BadInputError, UnavailableError) as error:
            if isinstance(error, TooLargeError) and file.uri == uri:
                raise
            complain(f"{file.uri}: {error}")
    # Beside many masks, a stray document is no reason to pass them over. Beside one each, they are the images.
    for file in masks if not understood and len(documents) < len(masks) else ():
        yield Annotation(file.uri, [file.uri], class_mask=partial(_class_mask, access, file))


def _class_mask(access: Access, file: Info) -> np.ndarray:
    return decode_class_mask(read_whole(file, ANNOTATIONS, access))


def _labelme_mask(access: Access, document: str, name: str) -> bytes:
    """Read a LabelMe mask from Masks/FOLDER, as the web tool keeps it, or from Masks beside the XML, as exports do."""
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
        if found := storage_for(document, access).find([place]):
            return read_whole(found[place], ANNOTATIONS, access)
    raise BadInputError(f"its mask {name} is not in a Masks folder beside the annotations")


def stem_of(name: str) -> str:
    base = posixpath.basename(name.replace("\\", "/").strip()).casefold()
    return posixpath.splitext(base)[0] if base.endswith(_PICTURES) else base


class ImageFinder:
    """Finds an annotation's image by stem, in any letter case. Among several with that stem, the folders decide."""

    def __init__(self, images: Iterable[str]) -> None:
        self._by_stem = defaultdict(list)
        for image in images:
            self._by_stem[stem_of(image)].append(image)

    def find(self, names: Iterable[str], *, but: str = "") -> str:
        problem = "no image has its name"
        for name in names:
            candidates = sorted(
                (_likeness(name, image, is_own_path=name == but), image)
                for image in self._by_stem.get(stem_of(name), ())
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
    ours, theirs = (path.replace("\\", "/").casefold().split("/") for path in (name, image))
    (own, *above), (other, *others) = ours[::-1], theirs[::-1]
    return _shared(above, others), _shared(ours, theirs) if is_own_path else own == other


def _shared(first: Sequence[str], second: Sequence[str]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))
