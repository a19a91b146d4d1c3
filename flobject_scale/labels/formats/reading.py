"""Finding annotation files, and recognising their formats."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial

import numpy as np

from flobject_scale.errors import BadInputError, UnavailableError, UsageError
from flobject_scale.files.clouds import root_of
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

MASK_SUFFIXES = (".png", ".bmp", ".tif", ".tiff", ".pgm", ".gif")
_CLASS_LISTS = ("data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names", "classes.names", "_darknet.labels")
_LEVELS_UP = 2  # from labels/train to data.yaml


def read_annotations(
    uri: str, access: Access, complain: Complain, listed: ClassList | None = None
) -> Iterator[Annotation]:
    """Yield the annotations in a file or a folder, in whichever format it turns out to have.

    XML and JSON files come first. If none of those can be read, YOLO's text files are tried, and then class masks.
    `listed` names YOLO's classes, in place of any list beside the labels.
    """
    storage = storage_for(uri, access)
    files = list(storage.find([uri]).values()) or sorted(storage.walk(uri))
    documents = _ending_in(files, (".xml", ".json"))
    masks = _ending_in(files, MASK_SUFFIXES)
    documents_read = 0
    problems: list[str] = []
    for file in documents:
        try:
            yield from _read_document(file, access, complain)
            documents_read += 1
        except (BadInputError, UnavailableError) as error:
            if isinstance(error, TooLargeError) and file.uri == uri:  # the user named this very file
                raise
            problems.append(f"{file.uri}: {error}")
    yolo_texts = {} if documents_read else _yolo_texts(_ending_in(files, (".txt",)), access, problems.append)
    for problem in problems:
        is_expected = yolo_texts and "notes.json" in problem  # Label Studio puts that file in its YOLO exports
        if not is_expected:
            complain(problem)
    if yolo_texts:
        list_near = cache(partial(_class_list_near, uri, files, access))
        for path, text in yolo_texts.items():
            class_list = listed if listed and listed.names else list_near(posixpath.dirname(path))
            yield read_yolo(text, path, class_list, complain)
    # A folder with as many unreadable documents as pictures holds images with bad annotations, and not masks.
    elif not documents_read and len(documents) < len(masks):
        yield from _mask_annotations(masks, access)
    elif not documents:
        raise UsageError(f"there are no annotations at {uri}; name XML, JSON or YOLO's text files, or class masks")


def _ending_in(files: Sequence[Info], suffixes: tuple[str, ...]) -> list[Info]:
    return [file for file in files if file.uri.lower().endswith(suffixes)]


def _read_document(file: Info, access: Access, complain: Complain) -> Iterator[Annotation]:
    """Yield the annotations in an XML or JSON file. Its first character says which it is."""
    data = read_whole(file, ANNOTATIONS, access)
    text = decoded_text(data)
    if text.lstrip().startswith("<"):
        yield from read_xml(data, file.uri, partial(_labelme_mask, access, file.uri), complain)
    else:
        yield from read_json(text, file.uri, complain)


def _mask_annotations(files: Sequence[Info], access: Access) -> Iterator[Annotation]:
    """Yield an annotation for each class mask. A file NAME that has a NAME_mask beside it is the image."""
    stems = {stem_of(file.uri) for file in files}
    if any("/SegmentationClass/" in file.uri for file in files):  # VOC's layout, which has instances too
        files = [file for file in files if "/SegmentationObject/" not in file.uri]
    for file in files:
        if f"{stem_of(file.uri)}_mask" not in stems:
            yield Annotation(file.uri, [file.uri], class_mask=partial(_class_mask, access, file))


def _yolo_texts(files: Sequence[Info], access: Access, complain: Complain) -> dict[str, str]:
    """Read the text files that hold YOLO's labels, by path. Return nothing if all of those are empty."""
    texts = {}
    for file in files:
        with skipping(complain, file.uri):
            texts[file.uri] = decoded_text(read_whole(file, ANNOTATIONS, access))
    labels = {uri: text for uri, text in texts.items() if is_yolo(text) and not uri.lower().endswith(_CLASS_LISTS)}
    return labels if any(map(str.strip, labels.values())) else {}


def _class_list_near(uri: str, files: Sequence[Info], access: Access, folder: str) -> ClassList:
    """Read the class list for a `folder` of YOLO's labels: the nearest in or above it, or else the only one anywhere.

    `uri` is the path that the user gave, and `files` are all that lie under it.
    """
    places = []
    levels = _LEVELS_UP + max(folder.count("/") - uri.count("/"), 0)
    for _ in range(levels + 1):
        places += [f"{folder}/{name}" for name in _CLASS_LISTS]
        folder = posixpath.dirname(folder)
    elsewhere = [file.uri for file in files if posixpath.basename(file.uri).lower() in _CLASS_LISTS]
    if len(elsewhere) == 1:
        places += elsewhere
    for place in places:
        if not place.startswith(f"{root_of(uri).rstrip('/')}/"):  # it is above the bucket
            continue
        if file := storage_for(uri, access).find([place]).get(place):
            return read_yolo_names(decoded_text(read_whole(file, CLASS_NAMES, access)), place)
    raise UsageError(f"YOLO's labels in {uri} have no data.yaml or classes.txt beside them; name it with --classes")


def _class_mask(access: Access, file: Info, colours: Mapping[int, int]) -> np.ndarray:
    return decode_class_mask(read_whole(file, ANNOTATIONS, access), colours)


def _labelme_mask(access: Access, document: str, name: str) -> bytes:
    """Read a LabelMe mask from Masks/FOLDER, as the web tool keeps it, or from Masks beside the XML, as exports do."""
    here = posixpath.dirname(document)  # in the web tool's layout, ROOT/Annotations/FOLDER
    above, _, folder = here.rpartition("/")
    root, _, parent = above.rpartition("/")
    name = posixpath.basename(name)
    places = [
        f"{here}/Masks/{name}",
        f"{root}/Masks/{folder}/{name}",
        f"{root}/{parent}/Masks/{name}",
        f"{here}/{name}",
    ]
    for place in places:
        if file := storage_for(document, access).find([place]).get(place):
            return read_whole(file, ANNOTATIONS, access)
    raise BadInputError(f"its mask {name} is not in a Masks folder beside the annotations")
