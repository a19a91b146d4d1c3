"""A labelled set of pictures, from a CSV list or from class folders."""

import posixpath
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flobject_scale.errors import BadInputError, MissingInputError, UsageError
from flobject_scale.files.storage import absolute, storage_for
from flobject_scale.ingest.listing.csv_list import CsvRow, heading, read_list
from flobject_scale.ingest.listing.inputs import kind_of, list_inputs
from flobject_scale.media.extraction.rows import row_of, still_render, working_still
from flobject_scale.media.framing import read_picture
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings
from flobject_scale.vision.picture import grey

MAX_PICTURES = 10_000  # the protocol compares every picture with every other


class Reading(NamedTuple):
    """How to read a labelled set."""

    group: str | None = None  # a column whose pictures stay on one side of each split
    crop: bool = False
    grey: bool = False
    root: str | None = None
    optional: bool = False  # whether `group` and `crop` apply only if the set has their columns


@dataclass(frozen=True)
class Labelled:
    """Pictures with a class each, and the flow of those that have a next image."""

    name: str
    pictures: list[np.ndarray]  # at working size
    motion: list[np.ndarray | None]
    labels: np.ndarray
    groups: np.ndarray | None
    paths: set[str]


def read_labelled(source: str, reading: Reading, settings: Settings, progress: Progress) -> Labelled:
    """Load a CSV list or a folder of class folders. Pictures that cannot be read are skipped with a note."""
    if reading.optional:
        reading = _supported_reading(source, reading, settings, progress)
    uri = absolute(source)
    rows = labelled_rows(source, reading, settings)
    if len(rows) > MAX_PICTURES:
        raise UsageError(f"{uri} has {len(rows):,} pictures, and the limit is {MAX_PICTURES:,}; take a sample")
    loaded = _load_all(rows, reading, settings, progress)
    labels = np.array([row.cells["label"].casefold() for row, _, _ in loaded])
    _, sizes = np.unique(labels, return_counts=True)
    if len(sizes) < 2 or sizes.min() < 2:
        raise UsageError(f"{uri} needs two classes or more, each with two pictures or more")
    groups = None
    if reading.group:
        groups = np.array([row.cells[heading(reading.group)].casefold() for row, _, _ in loaded])
        if len(set(groups)) < 2:
            raise UsageError(f"the column {reading.group} of {uri} has one value, and a split needs two")
    paths = {path for row in rows for path in (row.path, row.partner) if path}
    stem = posixpath.splitext(uri)[0].removesuffix("/labels")
    pictures = [picture for _, picture, _ in loaded]
    motion = [flow for _, _, flow in loaded]
    return Labelled(posixpath.basename(stem), pictures, motion, labels, groups, paths)


def _supported_reading(source: str, reading: Reading, settings: Settings, progress: Progress) -> Reading:
    """Return `reading` without the grouping or cropping that a set has no columns for, and tell the user."""
    columns = labelled_rows(source, Reading(), settings)[0].cells
    group = reading.group if heading(reading.group or "") in columns else None
    crop = reading.crop and "x" in columns
    if group != reading.group or crop != reading.crop:
        progress.note(f"{source} lacks the columns for --group or --crop, and is taken without")
    return Reading(group, crop, reading.grey)


def _load_all(
    rows: list[CsvRow], reading: Reading, settings: Settings, progress: Progress
) -> list[tuple[CsvRow, np.ndarray, np.ndarray | None]]:
    """Return each readable row with its picture and flow. A missing file before any good one is an error."""
    loaded: list[tuple[CsvRow, np.ndarray, np.ndarray | None]] = []
    with progress.task("read", len(rows), "pictures") as advance:
        for row in rows:
            try:
                loaded.append((row, *_load(row, reading, settings)))
            except (BadInputError, MissingInputError) as error:
                if not loaded and isinstance(error, MissingInputError):
                    raise UsageError(f"{row.where}: {row.path} does not exist; --root says where paths start") from None
                progress.warn(f"skipped {error}")
            advance(1)
    return loaded


def labelled_rows(source: str, reading: Reading, settings: Settings, *, videos: bool = False) -> list[CsvRow]:
    """List a set's paths and labels. Videos in class folders are left out, unless `videos` is set."""
    uri = absolute(source)
    if uri.lower().endswith((".csv", ".tsv")):
        rows = _listed(uri, reading, settings)
    else:
        rows = [row for row in _in_folders(uri, reading, settings) if videos or kind_of(row.path) == "image"]
    if not rows:
        raise UsageError(f"{uri} has no labelled pictures; give a CSV list, or a folder with one folder for each class")
    return rows


def _listed(uri: str, reading: Reading, settings: Settings) -> list[CsvRow]:
    """Read a CSV list, and check that every row has the cells that are needed."""
    file = storage_for(uri, settings.source).find([uri]).get(uri)
    if file is None:
        raise UsageError(f"{uri} does not exist; check the path")
    rows = read_list(file, settings.source, reading.root and absolute(reading.root))
    needed = ["label"]
    if reading.group:
        needed.append(heading(reading.group))
    if reading.crop:
        needed += ["x", "y"]
    for row in rows:
        for name in needed:
            if not row.cells.get(name):
                problem = f"its {name} is empty" if name in row.cells else f"there is no column {name}"
                raise UsageError(f"{row.where}: {problem}; the columns are {', '.join(row.cells)}")
    return rows


def _in_folders(uri: str, reading: Reading, settings: Settings) -> list[CsvRow]:
    """List the files under a folder, each labelled with the name of its top subfolder."""
    if reading.group or reading.crop:
        raise UsageError("--group and --crop read columns, and so need a CSV list in place of class folders")
    rows = []
    for path in sorted(list_inputs([uri], settings.source).inputs):
        subfolder, *rest = path.removeprefix(f"{uri}/").split("/")
        if rest:
            rows.append(CsvRow(path, path, "", {"label": subfolder}))
    return rows


def _load(row: CsvRow, reading: Reading, settings: Settings) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a row's working picture, and its flow to the next image if it has one."""

    def load(path: str) -> np.ndarray:
        # A window to crop is given in the file's own pixels, so the file is then decoded at full size.
        picture = read_picture(path, settings, at_least=None if reading.crop else 2 * settings.extract.size)
        picture = _window(picture, row) if reading.crop else picture
        return grey(picture)[..., None].repeat(3, axis=2) if reading.grey else picture

    picture, view = working_still(load(row.path), settings.extract)
    if not row.partner:
        return picture, None
    # Crop and scale the next image as the first was, and compute the flow as extraction does.
    next_picture = view.of(still_render(load(row.partner)))
    pair = row_of(picture, view.box, next_picture, None, settings.extract)
    return picture, pair[settings.train.flow_column]


def _window(picture: np.ndarray, row: CsvRow) -> np.ndarray:
    """Crop a picture to the window that its row gives."""
    names = ("x", "y", "size", "size") if "size" in row.cells else ("x", "y", "width", "height")
    try:
        x, y, width, height = (round(float(row.cells[name].replace(",", "."))) for name in names)
    except (KeyError, ValueError, OverflowError):
        raise UsageError(f"{row.where}: --crop needs numbers in x, y, and size or else width and height") from None
    if min(x, y) < 0 or min(width, height) < 1 or x + width > picture.shape[1] or y + height > picture.shape[0]:
        raise UsageError(f"{row.where}: the window lies outside its {picture.shape[1]}x{picture.shape[0]} picture")
    return picture[y : y + height, x : x + width]
