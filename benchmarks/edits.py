"""Small edited films with known transitions, and with all that is mistaken for one, to fit the shot networks to.

They are made of `motion-masks`, `davis-train`, `mot`, `copies`, CamVid and photographs. `clips`, `msvd` and
`transitions` are kept for testing.
"""

import io
from functools import cache
from itertools import islice
from typing import NamedTuple

import av
import cv2
import numpy as np

from benchmarks.common import data, decoded
from flobject_scale.media.shot_detection.thumbnails import thumbnail_of

WIDTH, HEIGHT = SIZE = 256, 144
Y, X = np.indices((HEIGHT, WIDTH), np.float32)
WORDS = ("The", "of", "market", "rain", "Minister", "says", "new", "LIVE", "2019", "results", "for", "Figure", "we")
# Seconds of hand-held footage without a change of shot; model-labelled.
UNCUT = (("cat.1.mp4", 10.2, 22), ("cat.1.mp4", 22, 35), ("cat.1.mp4", 37.5, 44), ("dog.1.mp4", 22.2, 34))
IN_TRANSITION = -1


class Film(NamedTuple):
    thumbnails: list
    times: np.ndarray
    shots: np.ndarray  # each frame's number of shot, or IN_TRANSITION
    is_middle: np.ndarray  # whether each frame is in the middle half of a transition


class Material(NamedTuple):
    videos: list
    photographs: list
    cut_outs: list


@cache
def material(folds):
    """Every fourth source is of one fold, so that some can be held out."""

    def chosen(paths):
        return [path for number, path in enumerate(sorted(paths)) if number % 4 in folds]

    def read(path):
        return cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)

    paths = chosen(data("motion-masks/videos").iterdir()) + chosen(data("davis-train").glob("videos/*"))
    paths += chosen(data("mot").glob("[MT]*.mp4"))  # PETS09 is also in `clips`
    videos = [list(islice(decoded(path, width=480, height=270), 400)) for path in paths]
    videos += [[read(path) for path in sorted(data("camvid/val").iterdir())]] * (0 in folds)
    for name, start, end in (each for number, each in enumerate(UNCUT) if number in folds):
        with av.open(data("copies") / name) as container:
            frames = (frame for frame in container.decode(video=0) if start < frame.time < end)
            videos.append([frame.to_ndarray(format="rgb24", width=480, height=270) for frame in frames])
    objects = chosen(data("ecssd/images").iterdir())
    masks = [cv2.imread(str(data("ecssd/masks") / f"{path.stem}.png"), cv2.IMREAD_GRAYSCALE) for path in objects]
    others = chosen([*data("coco100").rglob("*.jpg"), *data("annotations/voc100").rglob("*.jpg")])
    scenes = chosen(data("siftflow-lmo/images").iterdir())[::3]
    scenes += sorted(data("camvid/test").iterdir())[::4] * (0 in folds)  # some are at dusk
    cut_outs = [np.dstack([read(path), mask]) for path, mask in zip(objects, masks, strict=True)]
    return Material(videos, [read(path) for path in (*objects, *others, *scenes)], cut_outs)


class Editor:
    def __init__(self, seed, folds):
        self.random, self.material = np.random.default_rng(seed), material(folds)
        self.rate = self.pick([25, 25, 30, 30, 24, 24, 50, 15, 10, 12, 5, 1, 1 / 3])
        self.is_talk, self.is_unhurried, self.scene = self.chance(0.06), self.chance(0.25), None
        self.template = self.colour(), self.colour(), self.random.uniform(0, 0.25), self.random.uniform(0.25, 0.6)
        self.exposure = self.spread(0.1, 0.6) if self.chance(0.3) else 1
        self.has_one_look = self.chance(0.35)  # every shot has the colours of the first, as in one wood or one room
        self.look = None
        self.is_montage = self.chance(0.15)  # one dissolve follows close on another
        self.is_chase = seed % 8 == 0  # the camera follows a runner or an animal, and the background streams by

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def spread(self, low, high):
        return float(np.exp(self.random.uniform(np.log(low), np.log(high))))

    def colour(self):
        return self.random.integers(0, 256, 3).tolist() if self.chance(0.5) else [self.pick([0, 20, 235, 255])] * 3

    def wander(self, count, pace):
        """A smooth random path of about unit size, which turns every `pace` frames."""
        knots = self.random.normal(size=(int(count / pace) + 4, 1)).astype(np.float32)
        return cv2.resize(knots, (1, int(len(knots) * pace) + 1), interpolation=cv2.INTER_CUBIC)[:count, 0]

    def film(self, frames):
        pictures, shots, middles = [], [], []
        overlap = number = 0
        while len(pictures) < frames:
            is_edited = self.rate >= 10
            is_gradual = is_edited and self.chance(0.85 if self.is_montage else 0.5)
            length = self.spread(0.13, 0.4) if self.chance(0.15) else self.spread(0.35, 2.8)
            following = round(length * self.rate) if is_gradual else 0
            following = following or (self.pick([1, 1, 2]) if is_edited and self.chance(0.15) else 0)
            seconds = self.spread(3, 10) if self.is_unhurried else self.spread(0.5, 3)
            own = round(seconds * self.rate) if self.rate > 1 else self.pick([1, 1, 1, 1, 2, 8])
            if max(overlap, following) == 0 and not self.is_talk and self.chance(0.2):
                own = self.pick([1, 2, 2, 3, 5])
            if self.is_montage and min(overlap, following) >= 0.3 * self.rate and self.chance(0.7):
                own = 1 + round(self.random.uniform(0, 0.3) * self.rate)
            new = self.shot(overlap + own + following)
            if overlap:
                pictures[-overlap:], shots[-overlap:] = self.joined(pictures[-overlap:], new[:overlap], number)
            if overlap > 2:
                reach = max(overlap / 4, self.rate / 20)
                middles += [len(pictures) - 1 - at for at in range(overlap) if abs(at - (overlap - 1) / 2) <= reach]
            pictures += new[overlap:]
            shots += [number] * (own + following)
            overlap, number = following, number + 1
        times = np.arange(len(pictures)) / self.rate
        is_middle = np.isin(np.arange(len(pictures)), middles)
        return Film(self.broadcast(self.exposed(pictures)), times, np.array(shots), is_middle)

    def exposed(self, pictures):
        """The film as dim as its exposure, or as pale: in haze or under water, black is lifted."""
        if self.exposure == 1:
            return pictures
        lift = self.random.uniform(0, 180) * (1 - self.exposure) * self.chance(0.35)
        gamma = self.pick([1, 1, 1.6]) if self.exposure > 0.2 else 1
        levels = np.rint(lift + 255 * self.exposure * np.linspace(0, 1, 256) ** gamma).astype(np.uint8)
        return [cv2.LUT(picture, levels) for picture in pictures]

    def joined(self, old, new, number):
        """The frames of a transition, and their shots. One of a frame or two is a blended cut."""
        count, progress = len(old), (np.arange(len(old)) + 1) / (len(old) + 1)
        if count <= 2:
            progress = np.sort(self.random.uniform(0.15, 0.85, count))
            shots = [number - (share < 0.5) for share in progress]
            return [cv2.addWeighted(a, 1 - p, b, p, 0) for a, b, p in zip(old, new, progress, strict=True)], shots
        if self.chance(0.25):
            progress = progress**2 * (3 - 2 * progress)
        elif self.chance(0.15):
            progress = progress ** self.spread(0.6, 1.7)
        mix = self.dissolve() if self.is_montage else self.pick([*[self.dissolve] * 3, self.fade, self.wipe])()
        return [mix(*each) for each in zip(old, new, progress, strict=True)], [IN_TRANSITION] * count

    def dissolve(self):
        if self.chance(0.2):
            return mixed_in_linear_light
        gain = self.pick([1, 1, 1, 1, 1, 1, 1.5, 2])  # an additive one is brighter in the middle
        return lambda a, b, p: cv2.addWeighted(a, min(gain * (1 - p), 1), b, min(gain * p, 1), 0)

    def fade(self):
        level, middle = self.pick([0, 0, 0, 255]), self.pick([0.5, 0.5, 0.5, 0.25, 0.7, 0.001, 0.999])
        hold = self.pick([0, 0, 0.15, 0.3])

        def mix(a, b, p):
            share = max(((middle - p) / middle if p < middle else (p - middle) / (1 - middle)) - hold, 0) / (1 - hold)
            return cv2.convertScaleAbs(a if p < middle else b, alpha=share, beta=level * (1 - share))

        return mix

    def wipe(self):
        x, y, angle = X - WIDTH / 2, Y - HEIGHT / 2, self.pick([0, 0.5, 1, 1.5, self.random.uniform(0, 2)]) * np.pi
        line = x * np.cos(angle) + y * np.sin(angle)
        others = np.abs(line), np.hypot(x, y), -np.hypot(x, y), np.arctan2(x, y), line % 40, self.random.random(x.shape)
        order = self.pick([*others, *[line] * 9])
        order, softness = ((order - order.min()) / np.ptp(order)).astype(np.float32), self.pick([1e-3, 1e-3, 0.03, 0.3])

        def mix(a, b, p):
            share = ((np.float32(p * (1 + softness)) - order) / np.float32(softness)).clip(0, 1)
            return cv2.blendLinear(a, b, 1 - share, share)

        return mix

    def shot(self, count):
        if self.is_talk or self.chance(0.04):
            return self.slide(count)
        if self.chance(0.02) and self.scene:
            return [np.zeros((HEIGHT, WIDTH, 3), np.uint8)] * count
        pictures = self.filmed(count)
        for disturb, probability in (
            (self.flash, 0.2),
            (self.relight, 0.25),
            (self.caption, 0.3),
            (self.refocus, 0.06),
            (self.ripple, 0.12),
            (self.shade, 0.08),
        ):
            if count > 6 and self.chance(probability):
                disturb(pictures, self.random.integers(1, count - 2))
        return pictures

    def slide(self, count):
        paper, band, depth, size = self.template
        picture = np.full((2 * HEIGHT, 2 * WIDTH, 3), paper if self.is_talk else self.colour(), np.uint8)
        picture[: round(2 * HEIGHT * depth * self.is_talk)] = band
        for line in range(self.random.integers(2, 8)):
            self.write(picture, (30, 35 + round(line * 75 * size)), 1.4 * size)
        return [cv2.resize(picture, SIZE, interpolation=cv2.INTER_AREA)] * count

    def write(self, picture, place, size):
        ink = (0, 0, 0) if picture[min(place[1], len(picture) - 1), place[0]].mean() > 140 else (255, 255, 255)
        text = " ".join(self.random.choice(WORDS, self.random.integers(2, 7)))
        cv2.putText(picture, text, place, cv2.FONT_HERSHEY_SIMPLEX, size, ink, 1 + (size > 0.6), cv2.LINE_AA)

    def filmed(self, count):
        """A source through a moving camera. At times it is the last shot's, from another angle."""
        if is_reverse_angle := self.scene is not None and self.rate > 1 and self.chance(0.25):
            frames, grade, side = self.scene
        else:
            videos = [video for video in self.material.videos if not self.scene or video is not self.scene[0]]
            frames = self.pick(videos) if videos and self.chance(0.6) else [self.photograph()]
            gain = self.spread(0.2, 1.2) if self.exposure == 1 and self.chance(0.3) else 1
            side = self.pick([-1, 1])
            grey = self.pick([0, 0, 0, 0.5, 1])
            colours = (1 - grey) * np.eye(3)[self.random.permutation(3) if self.chance(0.3) else range(3)] + grey / 3
            grade = np.column_stack(
                [gain * colours, [self.random.uniform(0, 100) * max(1 - gain, 0) * self.chance(0.4)] * 3]
            )
        self.scene = frames, grade, -side
        if not is_reverse_angle and (self.rate <= 1 or (len(frames) > 1 and not self.is_chase and self.chance(0.35))):
            is_fixed = np.median(cv2.absdiff(frames[0], frames[len(frames) // 2])) < 12
            pictures = [cv2.resize(frame, SIZE) for frame in self.played(frames, count, is_fixed)]
        else:
            zoom = self.spread(2, 3) if is_reverse_angle else self.spread(1, 2)
            pictures = self.through_camera(self.played(frames, count), zoom, side)
        if is_bare := self.chance(0.1):  # a wall or a road, on which whatever comes is most of what there is to see
            pictures = [cv2.addWeighted(each, 0.25, cv2.blur(each, (61, 61)), 0.5, 30) for each in pictures]
        for _ in range(is_bare + self.pick([0, 0, 0, 1] if len(frames) > 1 or self.rate <= 1 else [0, 1, 1, 2, 4])):
            self.add_object(pictures)
        if self.is_chase and self.chance(0.7):
            self.add_object(pictures, is_followed=True)
        if self.rate > 5 and self.chance(0.1):
            self.add_pillar(pictures)
        if self.has_one_look:
            grade = self.matching_grade(pictures[count // 2])
        pictures = [cv2.transform(picture, grade) for picture in pictures]
        if self.chance(0.25):  # automatic exposure follows what comes into view
            means = np.array([cv2.mean(picture)[1] + 5 for picture in pictures], np.float32)
            gains = (means[0] / cv2.blur(means[:, None], (1, self.pick([5, 15, 31])))[:, 0]) ** self.pick([0.5, 1, 2])
            pictures = [
                cv2.convertScaleAbs(each, alpha=float(gain))
                for each, gain in zip(pictures, gains.clip(0.4, 2.5), strict=True)
            ]
        if self.chance(0.15):  # frames are dropped unevenly, and the last is held or the time passed over
            steps = self.random.choice([0, 1, 1, 1, 2] if self.chance(0.5) else [0, 0, 1, 1, 2, 3], count)
            pictures = [pictures[there_and_back(at, count)] for at in np.cumsum(steps)]
        return pictures

    def photograph(self):
        """A still. Some get detail as fine as grass in HD, which thumbnails alias into noise when the camera moves."""
        picture = self.pick(self.material.photographs)
        if self.chance(0.6):
            return picture
        picture = cv2.resize(picture, (768, 768 * picture.shape[0] // picture.shape[1]))
        edges = cv2.absdiff(picture, cv2.blur(picture, (9, 9)))[..., 1]
        strength = cv2.blur(edges, (15, 15)) * np.float32(self.spread(1, 4))
        detail = strength * self.random.standard_normal(strength.shape, np.float32)
        return cv2.add(picture, cv2.merge([detail] * 3), dtype=cv2.CV_8U)

    def matching_grade(self, picture):
        """The colour matrix that gives a picture about the mean and deviation of the film's first."""
        mean, deviation = (values[:, 0] for values in cv2.meanStdDev(picture))
        self.look = self.look or (mean, deviation)
        gains = np.clip(self.look[1] / (deviation + 1) * self.spread(0.85, 1.15), 0.4, 2)
        return np.column_stack([np.diag(gains), self.look[0] * self.spread(0.93, 1.07) - gains * mean])

    def played(self, frames, count, is_fixed=False):
        speed = self.pick([0.5, 1, 1, 1, 1, 2, 3]) * 25 / max(self.rate, 5)
        steps = np.full(count, speed) * (self.random.choice([1, 1, 1, 1, 4, 10], count) if self.chance(0.1) else 1)
        steps = steps.clip(max=15 if is_fixed else 4)  # more would be a cut
        return [frames[there_and_back(int(at), len(frames))] for at in np.cumsum(steps) + self.random.integers(1000)]

    def through_camera(self, frames, zoom, side):
        count, (height, width), rate = len(frames), frames[0].shape[:2], max(self.rate, 8)
        reach = self.spread(0.01, 0.7) * self.chance(0.6)
        pace, shake = self.spread(0.5, 5) * rate, self.spread(0.001, 0.02) * self.chance(0.25)
        x, y = (size * self.wander(count, pace) + shake * self.wander(count, 3) for size in (reach, reach / 3))
        if self.is_chase and self.rate >= 10:
            speeds = self.pick([-1, 1]) * self.spread(0.1, 2) * (1 + 0.5 * self.wander(count, pace))  # widths a second
            x = x + np.cumsum(speeds) / rate
        scale = np.exp(self.spread(0.02, 0.4) * self.chance(0.35) * self.wander(count, pace)) / zoom
        scale *= min(width / WIDTH, height / HEIGHT)
        turn = self.spread(0.01, 0.3) * self.chance(0.12) * self.wander(count, pace)
        x, y = width * (0.5 + side * (1 - 1 / zoom) / 2 + x / zoom), height * (0.5 + y / zoom)
        pictures, is_blurred = [], self.chance(0.6)
        for at, frame in enumerate(frames):
            linear = scale[at] * np.array(
                [[side * np.cos(turn[at]), -np.sin(turn[at])], [side * np.sin(turn[at]), np.cos(turn[at])]]
            )
            centre = (x[at] + width / 2) % (2 * width) - width / 2 if self.is_chase else x[at]  # the reflections repeat
            matrix = np.column_stack([linear, (centre, y[at]) - linear @ (WIDTH / 2, HEIGHT / 2)])
            picture = cv2.warpAffine(
                frame, matrix, SIZE, flags=cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT
            )
            smear = int(abs(x[at] - x[max(at - 1, 0)]) / scale[at] / 2) * is_blurred
            pictures.append(cv2.blur(picture, (min(smear, 40), 1)) if smear > 1 else picture)
        return pictures

    def add_object(self, pictures, is_followed=False):
        """Something moves in front, and may pass so near that it hides much."""
        cut_out, count = self.pick(self.material.cut_outs), len(pictures)
        size = self.spread(0.4, 1 if is_followed else 3) * HEIGHT / len(cut_out)
        cut_out = cv2.GaussianBlur(cut_out, (0, 0), self.pick([0.7, 0.7, 4]))
        pace, reach = self.spread(0.4, 4) * max(self.rate, 8), self.spread(0.03, 0.15 if is_followed else 0.8)
        x, y = (
            WIDTH * (self.random.random() + reach * self.wander(count, pace)),
            HEIGHT * (0.6 + reach / 3 * self.wander(count, pace)),
        )
        turns, middle = 25 * reach * self.wander(count, pace), np.divide(cut_out.shape[1::-1], 2)
        for at, picture in enumerate(pictures):
            matrix = cv2.getRotationMatrix2D(middle, float(turns[at]), size)
            matrix[:, 2] += (x[at], y[at]) - middle
            layer = cv2.warpAffine(cut_out, matrix, SIZE)
            share = layer[..., 3].astype(np.float32) / 255
            pictures[at] = cv2.blendLinear(picture, cv2.cvtColor(layer, cv2.COLOR_RGBA2RGB), 1 - share, share)

    def add_pillar(self, pictures):
        """A wall or a lorry goes by. It is like a wipe, but its surface moves with its edge."""
        width, speed = round(WIDTH * self.spread(0.15, 0.9)), WIDTH / self.spread(0.4, 3) / self.rate
        surface = cv2.resize(self.pick(self.material.photographs)[:120, :120], (width, HEIGHT))
        surface, first, way = (
            cv2.blur(surface, (1 + int(speed), 3)),
            self.random.integers(len(pictures)),
            self.pick([-1, 1]),
        )
        for at, picture in enumerate(pictures):
            left = round((WIDTH - width) / 2 + way * speed * (at - first))
            shown = picture[:, max(left, 0) : max(left + width, 0)]
            shown[:] = surface[:, max(-left, 0) :][:, : shown.shape[1]]

    def flash(self, pictures, first):
        x, y = self.random.uniform(0, SIZE)
        light = self.pick(
            [np.ones_like(X), np.exp(-((X - x) ** 2 + (Y - y) ** 2) / 100**2), (y < Y).astype(np.float32)]
        )
        gain, lift = self.random.uniform(0, 3), self.spread(15, 230)
        for start in {first, *self.random.integers(1, len(pictures) - 2, self.pick([0, 0, 1, 4]))}:
            length = self.pick([1, 1, 1, 2, 3, 4, 6]) if self.rate >= 20 else 1
            for at in range(start, min(start + length, len(pictures) - 1)):
                share = (light * np.float32(1 - (at - start) / length))[..., None]
                pictures[at] = cv2.convertScaleAbs(
                    pictures[at] * (1 + np.float32(gain) * share) + np.float32(lift) * share
                )

    def relight(self, pictures, first):
        gain, length = self.spread(0.45, 1.9), self.pick([1, 1, 3, 8, 20, 40])
        tint = self.random.uniform(0.85, 1.15, 3) if self.chance(0.4) else np.ones(3)
        for at in range(first, len(pictures)):
            pictures[at] = cv2.transform(pictures[at], np.diag((gain * tint) ** min((at - first + 1) / length, 1)))

    def caption(self, pictures, first):
        """Words, a band or an inset comes or goes: at once, fading or sliding."""
        layer, covered = np.zeros((HEIGHT, WIDTH, 3), np.uint8), np.zeros((HEIGHT, WIDTH), np.float32)
        top, kind = round(HEIGHT * self.random.uniform(0.62, 0.85)), self.pick(["words", "band", "band", "inset"])
        if kind == "band":
            band = (
                slice(top, top + round(HEIGHT * self.random.uniform(0.12, 0.3))),
                slice(self.pick([0, 15]), self.pick([150, 240, 256])),
            )
            layer[band], covered[band] = self.colour(), self.pick([0.7, 1, 1])
        elif kind == "inset":
            layer[10:70, 150:246], covered[10:70, 150:246] = (
                cv2.resize(self.pick(self.material.photographs), (96, 60)),
                1,
            )
        top = self.pick([top, 55]) if kind == "words" else top
        for line in range(self.pick([1, 2])):
            self.write(layer, (20, top + 14 + 15 * line), self.spread(0.35, 0.8))
        covered = np.maximum(covered, (layer[..., 0] > 128) * np.float32(1) * (covered == 0))
        length, is_leaving, slides = self.pick([1, 1, 1, 5, 12, 25]), self.chance(0.5), self.chance(0.4)
        for at, picture in enumerate(pictures):
            progress = min(max((at - first + 1) / length, 0), 1)
            if progress := 1 - progress if is_leaving else progress:
                share = covered * (progress * WIDTH > X) if slides else covered * np.float32(progress)
                pictures[at] = cv2.blendLinear(picture, layer, 1 - share, share)

    def refocus(self, pictures, first):
        length, most = self.spread(4, 25), self.spread(1, 4)
        for at, picture in enumerate(pictures):
            if (blur := most * np.exp(-(((at - first) / length) ** 2))) > 0.3:
                pictures[at] = cv2.GaussianBlur(picture, (0, 0), blur)

    def drifting_field(self, count, cells, seconds, channels):
        """Yield smooth random images of about unit size, so many cells high, that are renewed in that time."""
        pace = max(seconds * self.rate, 1)
        knots = self.random.standard_normal((int(count / pace) + 2, cells, 2 * cells, channels), np.float32)
        for at in range(count):
            knot, share = divmod(at / pace, 1)
            angle = share * np.pi / 2
            yield cv2.resize(
                cv2.addWeighted(knots[int(knot)], np.cos(angle), knots[int(knot) + 1], np.sin(angle), 0), SIZE
            )

    def ripple(self, pictures, _):
        """Water or leaves: all below some line moves, and no two parts alike."""
        size = np.float32(self.spread(0.7, 4)) * (self.pick([0, 0, 50, 80]) <= Y)
        grid, sizes = cv2.merge([X, Y]), cv2.merge([size, size])
        fields = self.drifting_field(len(pictures), self.pick([5, 12, 30]), self.spread(0.15, 1.2), 2)
        for at, field in enumerate(fields):
            places = grid + sizes * field
            pictures[at] = cv2.remap(pictures[at], places, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)

    def shade(self, pictures, _):
        """The shadows of clouds, or firelight: the light changes in each part on its own."""
        depth = self.spread(0.05, 0.3)
        for at, field in enumerate(self.drifting_field(len(pictures), self.pick([2, 3, 5]), self.spread(0.4, 3), 1)):
            gains = cv2.convertScaleAbs(cv2.exp(depth * field), alpha=100)
            pictures[at] = cv2.multiply(pictures[at], cv2.merge([gains] * 3), scale=0.01)

    def add_graphics(self, layer, covered):
        """Tiers of headlines and tickers, badges in the corners, and at times a panel at the side."""
        top = HEIGHT
        for _ in range(self.pick([1, 2, 2, 3])):
            top, bottom, left = top - self.random.integers(10, 19), top, self.pick([0, 0, 12])
            layer[top:bottom, left:], covered[top:bottom, left:] = self.colour(), 1
            for x in range(left + 2, WIDTH - 20, self.pick([70, 110, WIDTH])):
                self.write(layer, (x, bottom - 3), (bottom - top) / 28)
        badges = [(6, 8, 14, 45), (6, 200, 16, 48), (top - 22, 4, 22, 30), (0, 0, top, 30), (0, WIDTH - 30, top, 30)]
        for y, x, height, width in (badge for badge in badges if self.chance(0.5 if badge[2] < top else 0.12)):
            layer[y : y + height, x : x + width] = cv2.resize(self.pick(self.material.photographs), (width, height))
            covered[y : y + height, x : x + width] = 1

    def broadcast(self, pictures):
        """The thumbnails of the film with a channel's bars, logo and ticker, after noise and compression."""
        layer, covered = np.zeros((HEIGHT, WIDTH, 3), np.uint8), np.zeros((HEIGHT, WIDTH), np.uint8)
        if self.chance(0.25) and not self.is_talk:
            bars, depth = self.pick([(covered, 18), (covered, 18), (covered.T, 32), (covered.T, 85), (covered, 48)])
            bars[:depth] = bars[-depth:] = 1
        if self.chance(0.25):
            layer[8:22, 215:248], covered[8:22, 215:248] = self.colour(), 1
        if self.chance(0.4 if self.exposure == 1 else 0.1) and not self.is_talk:
            self.add_graphics(layer, covered)
        noise = self.spread(0.5, 6) * self.exposure**0.5
        grain = self.random.normal(0, noise, (7, HEIGHT, WIDTH, 1)).astype(np.int16).repeat(3, axis=3)
        is_grainy, sink = self.chance(0.5), io.BytesIO()
        crf = self.random.integers(14, 30) + 4 * np.log2(
            self.exposure
        )  # or little would be left of a dim film so small
        options = {
            "preset": self.pick(["superfast", "ultrafast"]),
            "crf": str(max(crf, 8)),
            "g": self.pick(["12", "50", "250"]),
        }
        with av.open(sink, "w", "h264") as container:
            stream = container.add_stream("libx264", 25, options | {"threads": "1"}, width=WIDTH, height=HEIGHT)
            for picture in pictures:
                picture = cv2.add(picture, self.pick(grain), dtype=cv2.CV_8U) if is_grainy else picture.copy()
                planes = cv2.cvtColor(cv2.copyTo(layer, covered, picture), cv2.COLOR_RGB2YUV_I420)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
            container.mux(stream.encode())
        sink.seek(0)
        with av.open(sink, "r", "h264") as container:
            return [thumbnail_of(frame) for frame in container.decode(video=0)]


def mixed_in_linear_light(old, new, share):
    """A "film dissolve", in which highlights come first and go last. Gamma is taken to be 2."""
    old_light, new_light = (cv2.multiply(picture, picture, dtype=cv2.CV_32F) for picture in (old, new))
    return cv2.convertScaleAbs(cv2.sqrt(cv2.addWeighted(old_light, 1 - share, new_light, share, 0)))


def there_and_back(step, count):
    return count - 1 - abs(step % max(2 * count - 2, 1) - (count - 1))


def edited_film(seed, folds):
    editor = Editor(seed, folds)
    return editor.film(round(15 * min(max(editor.rate, 2), 30)))
