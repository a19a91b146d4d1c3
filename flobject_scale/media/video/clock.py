"""Finding the jumps of a clock from display times alone, since Matroska records no others."""

from collections import deque

MAX_STEP_BACK = 0.5  # in seconds; a shorter one is jitter
MAX_STEP_FORWARD = 3600  # a shorter one is a pause in recording
_MAX_REORDERED = 16  # frames that H.264 and HEVC may decode before one and show after it


class Clock:
    """Follows the packets' display times, in seconds and in the order of the file."""

    def __init__(self) -> None:
        self.latest: float | None = None  # the highest time so far
        self._recent: deque[float] = deque(maxlen=_MAX_REORDERED + 1)

    def steps_back(self, time: float, is_keyframe: bool) -> bool:
        """Whether a time is earlier than the reordering of frames can explain."""
        if is_keyframe and self.latest is not None:
            return time < self.latest - MAX_STEP_BACK
        return len(self._recent) > _MAX_REORDERED and time < min(self._recent) - MAX_STEP_BACK

    def jumps(self, time: float, is_keyframe: bool) -> bool:
        """Whether a time steps back, or lies further ahead than a pause in recording would."""
        return self.steps_back(time, is_keyframe) or (self.latest is not None and time > self.latest + MAX_STEP_FORWARD)

    def advance(self, time: float) -> None:
        """Record the next packet's time."""
        self.latest = time if self.latest is None else max(self.latest, time)
        self._recent.append(time)
