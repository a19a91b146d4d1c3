"""Finding and reading true tracks: MOTChallenge's files, and DAVIS's folders of masks."""

import csv
import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from flobject_scale.errors import BadInputError, MissingInputError
from flobject_scale.files.storage import Info, absolute, decoded_text, storage_for
from flobject_scale.files.whole_files import ANNOTATIONS, read_whole
from flobject_scale.media.framing import read_image_file
from flobject_scale.media.images import decode_grey_mask, is_indexed
from flobject_scale.settings import Access, Settings

# In order of preference: a folder with STEM.gt.txt may also have a tracker's STEM.txt.
_MOT_PATHS = (r".*/([^/]+)/gt/gt\.txt", r".*/([^/]+)\.gt\.txt", r".*/([^/]+)\.txt")
_MASK_PATH = re.compile(r"(.*)/(\d+)\.png", re.IGNORECASE)
_SEPARATORS = ";\t, "  # the first that a line has is the file's
_STARTS_WITH_TWO_NUMBERS = re.compile(r"""[\s"';,]*\d[\d.e+]*["']?[\s;,]+["']?-?\d""")
_MOT_COLUMNS = "frame, id, x, y, width, height"
_WHITE = 255


@dataclass
class Truth:
    """The files that were found, by the stem of the video that they are about, in lower case."""

    mot_files: dict[str, list[Info]] = field(default_factory=dict)
    mask_folders: dict[str, list[dict[int, str]]] = field(default_factory=dict)  # each mask's URI, by frame number


def find_truth(path: str, access: Access) -> Truth:
    """List the MOT files and the folders of numbered masks at or below a path."""
    root = absolute(path)
    storage = storage_for(root, access)
    files = list(storage.walk(root) if storage.is_folder(root) else storage.find([root]).values())
    if not files:
        raise MissingInputError(f"there is no file at {root}; check the path")
    truth = Truth()
    for pattern in reversed(_MOT_PATHS):
        truth.mot_files |= _by_stem(files, pattern)
    folders = defaultdict[str, dict[int, str]](dict)
    for file in files:
        if match := _MASK_PATH.fullmatch(file.uri):
            folders[match[1]][int(match[2])] = file.uri
    for folder, masks in folders.items():
        truth.mask_folders.setdefault(posixpath.basename(folder).casefold(), []).append(masks)
    return truth


def _by_stem(files: Iterable[Info], pattern: str) -> dict[str, list[Info]]:
    """Group the files whose URIs match a pattern by its first group, in lower case."""
    groups = defaultdict(list)
    for file in files:
        if match := re.fullmatch(pattern, file.uri.casefold()):
            groups[match[1]].append(file)
    return groups


def read_mot(file: Info, access: Access) -> np.ndarray:
    """Return a MOT file's boxes as (n, 8): frame, id, x, y, width, height, flag and class. The last two default to 1.

    Blank lines and comments are passed over, as are a title and a header above the numbers.
    """
    lines = decoded_text(read_whole(file, ANNOTATIONS, access)).splitlines()
    first = next((number for number, line in enumerate(lines) if _STARTS_WITH_TWO_NUMBERS.match(line)), None)
    if first is None:
        raise BadInputError(f"{file.uri} has no line of {_MOT_COLUMNS}")
    separator = next((separator for separator in _SEPARATORS if separator in lines[first].strip()), ",")
    rows = {}  # by frame and id
    for number, line in enumerate(lines[first:], first + 1):
        if not line.strip(f'{_SEPARATORS}"') or line.lstrip().startswith("#"):
            continue
        try:
            row = _mot_row(next(csv.reader([line.strip()], delimiter=separator, skipinitialspace=True)))
            if row[:2] in rows:
                raise ValueError(f"frame {row[0]:.0f} has id {row[1]:.0f} twice; true tracks need an id for each thing")
        except (ValueError, csv.Error) as error:
            raise BadInputError(f"{file.uri}, line {number}: {error}") from None
        rows[row[:2]] = row
    return np.array(list(rows.values()))


def _mot_row(cells: list[str]) -> tuple[float, ...]:
    """Parse a line's cells as eight numbers, or raise `ValueError` with the reason."""
    while not cells[-1].strip():
        cells.pop()
    if not 6 <= len(cells) <= 10:
        raise ValueError(f"it has {len(cells)} values; MOT has {_MOT_COLUMNS}, and up to four more")
    values = [_number(cell) for cell in cells[:8]]
    frame, track, _, _, width, height = values[:6]
    if frame < 1 or not (frame.is_integer() and track.is_integer()):
        raise ValueError(f"it starts with {frame:g} and {track:g}; MOT has a frame counted from 1, and a whole id")
    if min(width, height) < 0:
        raise ValueError(f"its box is {width:g} by {height:g}; MOT has {_MOT_COLUMNS}")
    return (*values, 1, 1)[:8]


def _number(cell: str) -> float:
    """Parse a finite number, whose decimal mark may be a comma."""
    try:
        value = float(cell.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{cell!r} is not a number")
    return value


def read_mask(
    uri: str, settings: Settings, foreground: Collection[int], ignore: Collection[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return where a mask has an object, and which of its pixels count, as two boolean arrays.

    With no `foreground` values, an object is white in a grey mask, and any index but 0 and 255 in an indexed one.
    """
    try:
        data = read_image_file(uri, settings)
        values = decode_grey_mask(data)
    except BadInputError as error:
        raise BadInputError(f"{uri}: {error}") from None
    if not foreground:
        foreground = range(1, _WHITE) if is_indexed(data) else [_WHITE]
    is_counted = ~np.isin(values, list(ignore))
    return np.isin(values, list(foreground)) & is_counted, is_counted
