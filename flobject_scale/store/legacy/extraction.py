"""What older extractors did not record: where shots begin and end, and when a video's first frame is shown."""

import math
from collections.abc import Iterator, Sequence

from flobject_scale.media.pieces import PIECE_SECONDS
from flobject_scale.media.shot_detection.dividing import MAX_PART_SECONDS, SLACK, Section
from flobject_scale.media.video.timecode import Timecode
from flobject_scale.names import Begins
from flobject_scale.store.entries import Source

Bounds = tuple[float, float]  # start and end, in seconds

_MOST_FOR_ONE_LABEL_A_FRAME = 30  # above this rate, a timecode track may count pairs of frames


def inferred_sections(parts: Sequence[Bounds]) -> Iterator[Section]:
    """Yield a section for each of a video's parts, which are in order, from their bounds alone.

    Older extractors stored only the parts: they divided each shot at the borders of pieces, and then into equal parts.
    A section that starts a piece is taken to continue the shot before it, and any other to begin with a cut.
    """
    last_piece = None
    for run in _runs_of_one_section(parts):
        start, _ = run[0]
        _, end = run[-1]
        piece = start // PIECE_SECONDS
        begins: Begins | None = None
        if last_piece is None:
            begins = "start"
        elif piece == last_piece:
            begins = "cut"
        last_piece = piece
        for _ in run:
            yield Section(begins, start, end, start, end)


def lacks_only_first_time(source: Source) -> bool:
    """Tell whether an older release stored all of a source's facts but `first_time`, so its file need not be opened.

    That takes an image's size, or a video's rate and a timecode that can be read in only one way.
    """
    if source.kind == "image":
        return source.width is not None
    if source.rate is None:
        return False
    timecode = Timecode.of(source.rate, source.timecode)
    frame_field = int(timecode.at(0)[len("00:00:00:") :])
    # Those releases did not store the rate at which a timecode counts, which in fast video may be half the frame rate.
    # At 60 frames a second, ":10" may thus be frame 10 or frame 20, while ":00" and ":40" have only one meaning.
    is_ambiguous = timecode.base > _MOST_FOR_ONE_LABEL_A_FRAME and 0 < frame_field < timecode.base / 2
    return not is_ambiguous


def _runs_of_one_section(parts: Sequence[Bounds]) -> Iterator[list[Bounds]]:
    """Group consecutive parts that seem to come from dividing one long section. Any other part is a group of its own.

    Such parts are equally long, and just as many as their total length calls for.
    """
    runs: list[list[Bounds]] = []
    for part in parts:
        if runs and _may_share_a_section(runs[-1][-1], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    for run in runs:
        start, _ = run[0]
        _, end = run[-1]
        if math.ceil((end - start - SLACK) / MAX_PART_SECONDS) == len(run):  # as many as dividing would give
            yield run
        else:
            yield from ([part] for part in run)


def _may_share_a_section(earlier: Bounds, later: Bounds) -> bool:
    """Tell whether two parts are equally long and start in the same piece."""
    earlier_start, earlier_end = earlier
    start, end = later
    is_equally_long = abs(end - start - earlier_end + earlier_start) < SLACK
    return is_equally_long and start // PIECE_SECONDS == earlier_start // PIECE_SECONDS
