"""What happens to footage on its way round the web. Each alteration is made from a seeded generator."""

import cv2
import numpy as np

from flobject_scale.media.pieces import Piece
from flobject_scale.media.video.render import Renderer, display_size
from flobject_scale.media.video.timeline import PieceReader
from flobject_scale.vision.picture import resized, scaled
from tests.support.films import write_video

WORDS = ("you", "will", "not", "believe", "what", "happens", "next", "subscribe", "for", "more", "2027", "views")
MOST_LINES = 480


def frames_of(path, start=0.0, end=np.inf):
    """Each frame's time and picture, as a player shows it but no larger than 480 lines."""
    with open(path, "rb") as file:
        reader, renderer = PieceReader(file, Piece(), span=(start, end)), Renderer()
        for frame, time, _ in reader:
            shape = np.array(display_size(frame, reader.pixel_shape))
            yield time, renderer.render(frame, *np.rint(shape * min(MOST_LINES / shape.min(), 1)).astype(int).tolist())


def write(picture, random, place, size, colour, count=5):
    text = " ".join(random.choice(WORDS, count))
    cv2.putText(
        picture, text, tuple(map(int, place)), cv2.FONT_HERSHEY_SIMPLEX, size, colour, 1 + (size > 0.6), cv2.LINE_AA
    )


def cropped(random, height, width):
    """A third of the width and of the height go."""
    top, left = (random.integers(side // 3 + 1) for side in (height, width))
    return lambda picture: picture[top : top + 2 * height // 3, left : left + 2 * width // 3]


def captioned(random, height, width):
    layer, covered = np.zeros((height, width, 3), np.uint8), np.zeros((height, width), np.uint8)
    band, logo = (
        np.s_[int(0.8 * height) : int(0.95 * height)],
        np.s_[height // 20 : height // 5, -width // 4 : -width // 30],
    )
    layer[band], layer[logo], covered[band], covered[logo] = *random.integers(0, 160, (2, 3)), 1, 1
    write(layer, random, (0.05 * width, 0.91 * height), height / 320, (255, 255, 255))
    write(layer[logo], random, (2, 0.1 * height), height / 400, (255, 255, 0), 1)
    return lambda picture: cv2.copyTo(layer, covered, picture.copy())


def graded(random, height, width):
    gains, gamma = random.uniform(0.8, 1.25, 3), np.exp(random.uniform(-0.4, 0.4))
    curves = (255 * (np.arange(256)[:, None] / 255) ** gamma * gains * 1.15 - 15).clip(0, 255).astype(np.uint8)
    return lambda picture: cv2.LUT(picture, curves[:, None])


def bordered(random, height, width):
    down, across = (int(side * random.uniform(0.08, 0.25)) for side in (height, width))
    colour = [(255, 255, 255), (0, 0, 0), random.integers(0, 256, 3).tolist()][random.integers(3)]
    return lambda picture: cv2.copyMakeBorder(picture, down, down, across, across, cv2.BORDER_CONSTANT, value=colour)


def over_blur(random, height, width):
    """Across an upright screen or, if it is upright itself, in the middle of a wide one."""
    shape = (width * 16 // 9, width) if width > height else (height, height * 16 // 9)
    zoom, dimmed = max(shape[0] / height, shape[1] / width), random.choice([1, 0.7])

    def alter(picture):
        small = cv2.GaussianBlur(scaled(picture, zoom / 8), (0, 0), max(shape) / 300)
        top, left = ((own - side // 8) // 2 for own, side in zip(small.shape, shape, strict=False))
        whole = cv2.convertScaleAbs(
            resized(small[max(top, 0) :, max(left, 0) :][: shape[0] // 8, : shape[1] // 8], *shape[::-1]), alpha=dimmed
        )
        whole[(shape[0] - height) // 2 :, (shape[1] - width) // 2 :][:height, :width] = picture
        return whole

    return alter


def on_page(random, height, width):
    """A phone's or a desktop's screenshot of a player among text, in a light or a dark theme."""
    paper, ink = [((255,) * 3, (20,) * 3), ((18,) * 3, (235,) * 3), ((245, 240, 230), (40,) * 3)][random.integers(3)]
    is_phone = random.random() < 0.5
    page = np.full((1560, 720, 3) if is_phone else (900, 1440, 3), paper, np.uint8)
    scale = min((720 if is_phone else random.integers(640, 960)) / width, 620 / height)
    rows, columns = round(height * scale), round(width * scale)
    top, left = random.integers(70, 200), (720 - columns) // 2 if is_phone else random.integers(20, 200)
    page[:50] = random.integers(0, 256, 3)
    for y in range(top + rows + 45, len(page), 38):
        write(page, random, (left + 15, y), 0.8, ink, 8)
    for y in () if is_phone else range(top, 800, 130):
        page[y : y + 100, 1190:1370] = resized(random.integers(0, 256, (5, 8, 3), np.uint8), 180, 100)

    def alter(picture):
        whole = page.copy()
        whole[top : top + rows, left : left + columns] = resized(picture, columns, rows)
        whole[top + rows - 8 : top + rows - 3, left : left + columns // 3] = (255, 0, 0)
        return whole

    return alter


PICTURE_CHANGES = {
    "crop of a third": cropped,
    "logo and caption": captioned,
    "mirror": lambda *_: lambda picture: picture[:, ::-1],
    "grey": lambda *_: lambda picture: cv2.cvtColor(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB),
    "graded colour": graded,
    "borders": bordered,
    "blurred fill": over_blur,
}
CHANGES = ("re-encoding", "half the size", "15 frames a second", *PICTURE_CHANGES)


def altered_clip(frames, changes, random, path):
    """Write frames, each a time and a picture, with those changes. Returns the time of the first."""
    times, pictures = np.array([time for time, _ in frames]), [picture for _, picture in frames]
    for name in (name for name in PICTURE_CHANGES if name in changes):
        pictures = list(map(PICTURE_CHANGES[name](random, *pictures[0].shape[:2]), pictures))
    start, times = times[0], times - times[0]
    if "15 frames a second" in changes:
        wanted = np.arange(0, times[-1], 1 / 15)
        times, pictures = wanted, [pictures[at] for at in np.searchsorted(times, wanted + 0.01) - 1]
    size = [side // (4 if "half the size" in changes else 2) * 2 for side in pictures[0].shape[1::-1]]
    options = {"crf": "34" if "re-encoding" in changes else "24", "preset": "superfast", "threads": "1"}
    rate = round((len(times) - 1) / times[-1])
    write_video(
        path,
        (resized(np.ascontiguousarray(each), *size) for each in pictures),
        rate=rate,
        times=times,
        options=options,
        bit_rate=0,
    )
    return float(start)
