"""From what the user named (files, folders, globs, prefixes and lists) to the videos and images meant."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from flobject_scale.errors import FlobjectError, MissingError, MissingInputError, UnavailableError, UsageError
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
    file: Info  # with no version if it could not be found
    kind: Kind  # by its name; extraction goes by its content
    partner: Info | None = None
    is_still: bool = False  # a list says that it has no partner
    as_listed: str = ""  # the path that a list gives, whose links have not been followed

    @property
    def files(self) -> tuple[Info, ...]:
        return (self.file, self.partner) if self.partner else (self.file,)

    @property
    def version(self) -> str:
        return "+".join(file.version for file in self.files) if all(file.version for file in self.files) else ""

    @property
    def ctime(self) -> int:
        return max(file.ctime for file in self.files)

    def as_name(self) -> Name:
        partner = self.partner.uri if self.partner else ""
        return Name(name=self.file.uri, kind=self.kind, version=self.version, ctime=self.ctime, partner=partner)

    def is_as(self, row: Name) -> bool:
        """Tell whether these are the very files that the row was made from."""
        has_its_partner = row.refused or row.partner == (self.partner.uri if self.partner else "")
        is_same = row.version == self.version and has_its_partner
        return bool(self.version) and is_same and row.ctime in (0, self.ctime)


@dataclass
class Listing:
    inputs: dict[str, Input] = field(default_factory=dict)  # by source
    passed_over: Counter[str] = field(default_factory=Counter)  # files of other kinds, by extension
    excluded: set[str] = field(default_factory=set)
    folders: list[str] = field(default_factory=list)  # that were walked whole

    def add(self, new: Input) -> None:
        old = self.inputs.get(new.file.uri)
        if old and old.partner and new.partner and old.partner.uri != new.partner.uri:
            raise UsageError(f"{new.file.uri} is listed with two different next images; keep one, or copy the image")
        if not (old and old.partner):
            self.inputs[new.file.uri] = new


def list_inputs(
    sources: Sequence[str], access: Access, *, store: str | None = None, exclude: Sequence[str] = ()
) -> Listing:
    if not sources:
        raise UsageError("name at least one source: a file, folder, glob, CSV list or s3:// prefix")
    listing = Listing()
    for uri in map(absolute, sources):
        root, candidates = _expand(uri, access, listing.passed_over)
        found = [candidate for candidate in candidates if not (store and candidate.file.uri.startswith(f"{store}/"))]
        if not found:
            raise FlobjectError(f"there are no videos or images in {uri}; check the path")
        listing.folders += [root] * (root == uri)
        is_excluded = exclusion(exclude, root)
        for candidate in found:
            if any(map(is_excluded, filter(None, (candidate.file.uri, candidate.as_listed)))):
                listing.excluded.add(candidate.file.uri)
            else:
                listing.add(candidate)
    return listing


def list_queries(sources: Sequence[str], access: Access, *, videos: bool = False) -> list[str]:
    """Return the images in folders, globs and lists, and perhaps the videos. Anything else stays as named."""
    images: list[str] = []
    for name in sources:
        try:
            root, found = _expand(absolute(name), access, Counter())
        except (MissingInputError, UnavailableError):
            images.append(name)
            continue
        uris = {source.file.uri: videos or source.kind == "image" for source in found}
        if absolute(name) in uris:
            images.append(name)
        elif any(uris.values()):
            images += sorted(uri for uri, is_wanted in uris.items() if is_wanted)
        else:
            raise FlobjectError(f"there are no {'videos or ' * videos}images in {root}; check the path")
    return list(dict.fromkeys(images))


def find_again(receipts: Iterable[tuple[str, Kind, str]], access: Access) -> Iterator[Input]:
    """Yield the inputs that have these sources, kinds and partners, as they are now."""
    wanted = list(receipts)
    uris = {uri for source, _, partner in wanted for uri in (source, partner) if uri}
    found: dict[str, Info] = {}
    for storage in {storage_for(uri, access) for uri in uris}:
        found |= storage.find(uri for uri in uris if storage_for(uri, access) is storage)
    for source, kind, partner in wanted:
        first, second = (found.get(uri, Info(uri, 0, "")) for uri in (source, partner))
        yield Input(first, kind, second if partner else None)


def _expand(uri: str, access: Access, passed_over: Counter[str]) -> tuple[str, Iterable[Input]]:
    """Return the folder that a source starts from, and its inputs. A name that exists is never a pattern."""
    storage = storage_for(uri, access)
    try:
        file = storage.stat(uri)
    except UnavailableError as error:
        if storage.is_folder(uri):
            return uri, _media(storage.walk(uri), passed_over)
        if not isinstance(error, MissingError):
            raise
    else:
        folder = posixpath.dirname(uri)
        if _extension(uri) not in _LISTS:
            return folder, [Input(file, kind_of(uri))]
        rows = read_list(file, access)
        found = find_again(
            ((row.path, "image" if row.partner else kind_of(row.path), row.partner) for row in rows), access
        )
        return folder, [
            new._replace(is_still=row.cells.get("next_image") == "", as_listed=row.as_written(folder))
            for new, row in zip(found, rows, strict=True)
        ]

    # Brackets in a folder's name are more often its name than a pattern.
    for magic in ("*?", "*?["):
        if (start := fixed_folder(uri, magic)) != uri and storage.is_folder(folder := absolute(start or "/")):
            return folder, _media(storage.glob(folder, uri[len(start) + 1 :]), passed_over)
    raise MissingInputError(f"{uri} does not exist; check the path")


def _media(files: Iterable[Info], passed_over: Counter[str]) -> Iterator[Input]:
    for file in files:
        extension = _extension(file.uri)
        # A folder that cannot be listed stays in, to be reported, and so does a link that may have led to one.
        if extension in _KINDS or not file.version:
            yield Input(file, kind_of(file.uri))
        else:
            passed_over[extension] += 1


def _extension(uri: str) -> str:
    return posixpath.splitext(uri)[1][1:].lower()


def kind_of(uri: str) -> Kind:
    return _KINDS.get(_extension(uri), "video")


def kind_by_content(given: Input, file: IO[bytes]) -> Kind:
    """Return what a file is. Its name counts only if it is neither, so that the error is the one that is expected."""
    from flobject_scale.media.images import header_of

    if given.partner or (given.is_still and given.kind == "image"):
        return "image"
    if header := header_of(file):
        return "video" if header.is_animated else "image"
    file.seek(0)
    return "video" if _VIDEO_SIGNATURE.match(file.read(_SIGNATURE_BYTES)) else given.kind
