"""Finding annotation files, and recognising their formats."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial

import numpy as np

from flobject_scale.errors import BadInputError, UnavailableError, UsageError
from flobject_scale.files.storage import Info, decoded_text, storage_for
from flobject_scale.files.whole_files import ANNOTATIONS, CLASS_NAMES, TooLargeError, read_whole
from flobject_scale.labels.formats.class_lists import ClassList, read_yolo_names
from flobject_scale.labels.formats.json_formats import read_json
from flobject_scale.labels.formats.pairing import stem_of
from flobject_scale.labels.formats.records import Annotation, Complain, skipping
from flobject_scale.labels.formats.xml_formats import read_xml
from flobject_scale.labels.formats.yolo import is_yolo, read_yolo
from flobject_scale.media.images import decode_class_mask
from flobject_scale.settings import Access

_MASKS = (".png", ".bmp", ".tif", ".tiff", ".pgm", ".gif")
_CLASS_LISTS = ("data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names", "classes.names", "_darknet.labels")
_LEVELS_UP = 2  # from labels/train to data.yaml


def read_annotations(
    uri: str, access: Access, complain: Complain, listed: ClassList | None = None
) -> Iterator[Annotation]:
    """Yield the annotations in a file or a folder: XML and JSON files, or else YOLO's text files, or else masks."""
    storage = storage_for(uri, access)
    files = list(storage.find([uri]).values()) or sorted(storage.walk(uri))
    documents, texts, masks = (
        [file for file in files if file.uri.lower().endswith(suffixes)]
        for suffixes in ((".xml", ".json"), ".txt", _MASKS)
    )
    understood, problems = 0, list[str]()
    for file in documents:
        try:
            data = read_whole(file, ANNOTATIONS, access)
            if (text := decoded_text(data)).lstrip().startswith("<"):
                yield from read_xml(data, file.uri, partial(_labelme_mask, access, file.uri), complain)
            else:
                yield from read_json(text, file.uri, complain)
            understood += 1
        except (BadInputError, UnavailableError) as error:
            if isinstance(error, TooLargeError) and file.uri == uri:
                raise
            problems.append(f"{file.uri}: {error}")
    labels = {} if understood else _yolo_texts(texts, access, problems.append)
    for problem in problems:
        if not (labels and "notes.json" in problem):  # Label Studio's
            complain(problem)
    if labels:
        near = cache(partial(_class_list_near, uri, files, access))
        for name, text in labels.items():
            yield read_yolo(text, name, listed if listed and listed.names else near(posixpath.dirname(name)), complain)
    # Beside many masks, a stray document is no reason to pass them over. Beside one each, they are the images.
    elif not understood and len(documents) < len(masks):
        suffixed = {stem_of(file.uri) for file in masks}
        if any("/SegmentationClass/" in file.uri for file in masks):  # VOC's layout, which has instances too
            masks = [file for file in masks if "/SegmentationObject/" not in file.uri]
        for file in (each for each in masks if f"{stem_of(each.uri)}_mask" not in suffixed):
            yield Annotation(file.uri, [file.uri], class_mask=partial(_class_mask, access, file))
    elif not documents:
        raise UsageError(f"there are no annotations at {uri}; name XML, JSON or YOLO's text files, or class masks")


def _yolo_texts(files: Sequence[Info], access: Access, complain: Complain) -> dict[str, str]:
    """Return the texts that are YOLO's, by their paths, unless all are empty. Others may be lists or notes."""
    texts = {}
    for file in files:
        with skipping(complain, file.uri):
            texts[file.uri] = decoded_text(read_whole(file, ANNOTATIONS, access))
    own = {uri: text for uri, text in texts.items() if is_yolo(text) and not uri.lower().endswith(_CLASS_LISTS)}
    return own if any(map(str.strip, own.values())) else {}


def _class_list_near(uri: str, files: Sequence[Info], access: Access, folder: str) -> ClassList:
    """Return the nearest list in or above a folder of labels, or else the only one elsewhere among the files."""
    places, levels = [], _LEVELS_UP + max(folder.count("/") - uri.count("/"), 0)
    for _ in range(levels + 1):
        places += [f"{folder}/{name}" for name in _CLASS_LISTS]
        folder = posixpath.dirname(folder)
    elsewhere = [file.uri for file in files if posixpath.basename(file.uri).lower() in _CLASS_LISTS]
    places += elsewhere if len(elsewhere) == 1 else []
    for place in (each for each in places if each.count("/") > 2 * each.startswith("s3:")):
        if found := storage_for(uri, access).find([place]):
            return read_yolo_names(decoded_text(read_whole(found[place], CLASS_NAMES, access)), place)
    raise UsageError(f"YOLO's labels in {uri} have no data.yaml or classes.txt beside them; name it with --classes")


def _class_mask(access: Access, file: Info, colours: Mapping[int, int]) -> np.ndarray:
    return decode_class_mask(read_whole(file, ANNOTATIONS, access), colours)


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
