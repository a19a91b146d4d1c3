"""From what the user named (files, folders, globs, prefixes and lists) to the videos and images meant."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from flobject_scale.errors import FlobjectError, MissingError, MissingInputError, UnavailableError, UsageError
from flobject_scale.files.clouds import SCHEMES
from flobject_scale.files.globs import fixed_folder
from flobject_scale.files.naming import exclusion
from flobject_scale.files.storage import Info, absolute, storage_for
from flobject_scale.ingest.listing.csv_list import read_list
from flobject_scale.settings import Access
from flobject_scale.store.entries import Kind, Name

_VIDEOS = (
    "264 265 360 3g2 3gp asf avi avifs dav divx dv f4v flv gif h264 h265 hevc insv ivf m1v m2t m2ts m2v m4a m4v mkv "
    "mod mov mp4 mpe mpeg mpg mts mxf nut ogm ogv qt rm rmvb tod ts vob webm wmv y4m"
)
_IMAGES = "apng avif bmp heic heif hif insp jfif jp2 jpe jpeg jpg jps mpo pgm png pnm ppm tif tiff webp"
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(_VIDEOS.split(), "video"),
    **dict.fromkeys(_IMAGES.split(), "image"),
}
_LISTS = ("csv", "tsv")
# MP4 but not HEIF, Matroska, AVI, FLV, Ogg, ASF, MXF, MPEG-PS and MPEG-TS.
_VIDEO_SIGNATURE = re.compile(
    rb"....(ftyp(?!avif|hei|mif1)|moov|mdat|wide)|\x1aE\xdf\xa3|RIFF....AVI |FLV|OggS|0&\xb2u|"
    rb"\x06\x0e\+4|\0\0\1|(....)?G.{187}(....)?G",
    re.DOTALL,
)
_SIGNATURE_BYTES = 256


class Input(NamedTuple):
    """A video, an image or a pair of images, as it was listed."""

    file: Info  # with no version if it could not be found
    kind: Kind  # by its name; extraction goes by its content
    partner: Info | None = None  # the second image of a pair
    is_still: bool = False  # a list says that it has no partner
    as_listed: str = ""  # the path that a list gives, whose links have not been followed

    @property
    def files(self) -> tuple[Info, ...]:
        return (self.file, self.partner) if self.partner else (self.file,)

    @property
    def version(self) -> str:
        """The files' versions joined by "+", or "" if one of the files could not be found."""
        if not self.partner:
            return self.file.version
        return f"{self.file.version}+{self.partner.version}" if self.file.version and self.partner.version else ""

    @property
    def ctime(self) -> int:
        """The latest change time of its files."""
        return max(self.file.ctime, self.partner.ctime) if self.partner else self.file.ctime

    def as_name(self) -> Name:
        """Return a row for the names table that records these files, and has no source yet."""
        partner = self.partner.uri if self.partner else ""
        return Name(name=self.file.uri, kind=self.kind, version=self.version, ctime=self.ctime, partner=partner)

    def is_unchanged(self, row: Name) -> bool:
        """Tell whether the files have the version, change time and partner that their row recorded."""
        if not self.version or row.version != self.version:
            return False
        # A refused row keeps the partner of the source that it still has, and not that of the refused version.
        has_same_partner = row.refused or row.partner == (self.partner.uri if self.partner else "")
        return has_same_partner and row.ctime in (0, self.ctime)  # 0 if none was recorded


@dataclass
class Listing:
    """The inputs that a command's arguments mean, and what was left out."""

    inputs: dict[str, Input] = field(default_factory=dict)  # by name
    passed_over: Counter[str] = field(default_factory=Counter)  # files of other kinds, by extension
    excluded: set[str] = field(default_factory=set)
    folders: list[str] = field(default_factory=list)  # that were walked whole

    def add(self, new: Input) -> None:
        """Add an input. If a file is listed both alone and as a pair's first image, the pair wins."""
        old = self.inputs.get(new.file.uri)
        if old and old.partner and new.partner and old.partner.uri != new.partner.uri:
            raise UsageError(f"{new.file.uri} is listed with two different next images; keep one, or copy the image")
        if not (old and old.partner):
            self.inputs[new.file.uri] = new


def list_inputs(
    sources: Sequence[str], access: Access, *, store: str | None = None, exclude: Sequence[str] = ()
) -> Listing:
    """Expand files, folders, globs and CSV lists into inputs. Files inside the `store` or in `exclude` are left out."""
    if not sources:
        raise UsageError(f"name at least one source: a file, folder, glob or CSV list, or an {SCHEMES} prefix")
    listing = Listing()
    for uri in map(absolute, sources):
        root, candidates = _expand(uri, access, listing.passed_over)
        inputs = [given for given in candidates if not (store and given.file.uri.startswith(f"{store}/"))]
        if not inputs:
            raise FlobjectError(f"there are no videos or images in {uri}; check the path")
        if root == uri:  # it is a folder, and not a file, list or glob
            listing.folders.append(root)
        is_excluded = exclusion(exclude, root)
        for given in inputs:
            if is_excluded(given.file.uri) or (given.as_listed and is_excluded(given.as_listed)):
                listing.excluded.add(given.file.uri)
            else:
                listing.add(given)
    return listing


def list_queries(sources: Sequence[str], access: Access, *, videos: bool = False) -> list[str]:
    """Expand folders, globs and lists into their images, and with `videos` into their videos too.

    A single file, or a name that cannot be found, stays as it was given.
    """
    queries: list[str] = []
    for name in sources:
        try:
            root, candidates = _expand(absolute(name), access, Counter())
        except (MissingInputError, UnavailableError):
            queries.append(name)
            continue
        kinds = {given.file.uri: given.kind for given in candidates}
        wanted = sorted(uri for uri, kind in kinds.items() if videos or kind == "image")
        if absolute(name) in kinds:  # it is a single file
            queries.append(name)
        elif wanted:
            queries += wanted
        else:
            what = "videos or images" if videos else "images"
            raise FlobjectError(f"there are no {what} in {root}; check the path")
    return list(dict.fromkeys(queries))


def current_inputs(rows: Iterable[Name], access: Access) -> list[Input]:
    """Return an input for each row of the names table, with its files as they are now."""
    return find_inputs([(row.name, row.kind, row.partner) for row in rows], access)


def find_inputs(wanted: Sequence[tuple[str, Kind, str]], access: Access) -> list[Input]:
    """Look up files in bulk, and return an input for each (name, kind, partner). A missing file has no version."""
    by_storage = defaultdict(set)
    for name, _, partner in wanted:
        for uri in filter(None, (name, partner)):
            by_storage[storage_for(uri, access)].add(uri)
    files: dict[str, Info] = {}
    for storage, uris in by_storage.items():
        files |= storage.find(uris)
    inputs = []
    for name, kind, partner in wanted:
        first = files.get(name, Info(name, 0, ""))
        second = files.get(partner, Info(partner, 0, "")) if partner else None
        inputs.append(Input(first, kind, second))
    return inputs


def _expand(uri: str, access: Access, passed_over: Counter[str]) -> tuple[str, Iterable[Input]]:
    """Return the folder that a file, folder, glob or list starts from, and the inputs that it means.

    A name that exists is never taken for a glob. Files of other kinds are counted in `passed_over`.
    """
    storage = storage_for(uri, access)
    try:
        file = storage.stat(uri)
    except UnavailableError as error:
        if storage.is_folder(uri):
            return uri, _media_among(storage.walk(uri), passed_over)
        if not isinstance(error, MissingError):
            raise
    else:
        if _extension(uri) in _LISTS:
            return posixpath.dirname(uri), _inputs_of_list(file, access)
        return posixpath.dirname(uri), [Input(file, kind_of(uri))]

    # Nothing has that name, so try it as a glob. Brackets, as in "trip [2020]/*.mp4", are first taken literally.
    for wildcards in ("*?", "*?["):
        fixed = fixed_folder(uri, wildcards)
        if fixed == uri:
            continue
        folder = absolute(fixed or "/")
        if storage.is_folder(folder):
            return folder, _media_among(storage.glob(folder, uri[len(fixed) + 1 :]), passed_over)
    raise MissingInputError(f"{uri} does not exist; check the path")


def _inputs_of_list(file: Info, access: Access) -> list[Input]:
    """Return an input for each line of a CSV list. An empty `next_image` says that an image has no partner."""
    folder = posixpath.dirname(file.uri)
    rows = read_list(file, access)
    inputs = find_inputs(
        [(row.path, "image" if row.partner else kind_of(row.path), row.partner) for row in rows], access
    )
    return [
        given._replace(is_still=row.cells.get("next_image") == "", as_listed=row.as_written(folder))
        for given, row in zip(inputs, rows, strict=True)
    ]


def _media_among(files: Iterable[Info], passed_over: Counter[str]) -> Iterator[Input]:
    """Yield the files that have a video's or an image's extension, and count the others in `passed_over`."""
    for file in files:
        extension = _extension(file.uri)
        # An entry with no version is a folder that cannot be listed, or a broken link. It stays in, to be reported.
        if extension in _KINDS or not file.version:
            yield Input(file, kind_of(file.uri))
        else:
            passed_over[extension] += 1


def _extension(uri: str) -> str:
    return posixpath.splitext(uri)[1][1:].lower()


def kind_of(uri: str) -> Kind:
    """Return what a file is by its extension. An unknown one counts as video."""
    return _KINDS.get(_extension(uri), "video")


def kind_by_content(given: Input, file: IO[bytes]) -> Kind:
    """Return "video" or "image", going by a file's first bytes. An animated image counts as a video.

    What a list gives as a pair or a still is always an image. A file that looks like neither keeps the kind that its
    extension suggests, so that the decoder's error is about that.
    """
    from flobject_scale.media.images import header_of

    if given.partner or (given.is_still and given.kind == "image"):
        return "image"
    if header := header_of(file):
        return "video" if header.is_animated else "image"
    file.seek(0)
    return "video" if _VIDEO_SIGNATURE.match(file.read(_SIGNATURE_BYTES)) else given.kind
