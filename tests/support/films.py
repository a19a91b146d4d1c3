"""Small videos made on the spot, with known contents."""

from fractions import Fraction

import av
import cv2
import numpy as np

# With its macroblock tree, x264 on AVX-512 gives other bytes for the same pictures from one call to the next.
_X264 = {"preset": "veryfast", "crf": "18", "g": "50", "mbtree": "0"}


def scenery(seed, width=320, height=180):
    """A picture with detail at every scale, different for each seed."""
    random = np.random.default_rng(seed)
    layers = [cv2.resize(random.random((n, n, 3)), (width, height), interpolation=cv2.INTER_CUBIC) for n in (3, 9, 40)]
    picture = (60 + 150 * (0.5 * layers[0] + 0.3 * layers[1] + 0.2 * layers[2])).astype(np.uint8)
    for _ in range(12):
        corners = random.integers(0, (width, height), (3, 2))
        cv2.fillPoly(picture, [corners], random.integers(40, 240, 3).tolist(), cv2.LINE_AA)
    return cv2.addWeighted(picture, 0.8, (255 * layers[2].clip(0, 1)).astype(np.uint8), 0.2, 0)


def shot(seed, frames, width=320, height=180, speed=3):
    """Scenery with a textured square that slides to and fro, `speed` pixels a frame."""
    background, side = scenery(seed, width, height), height // 4
    square = scenery(999, side, side)[..., ::-1]
    for number in range(frames):
        picture, room = background.copy(), width - side
        x = room - abs(number * speed % (2 * room) - room)
        picture[side : 2 * side, x : x + side] = square
        yield picture


def write_video(path, pictures, *, rate=25, codec="libx264", times=None, options=None, prepare=None, **context):
    """`times` are seconds, `prepare` may alter the stream, and `context` sets attributes of the encoder."""
    options = _X264 | (options or {}) if codec == "libx264" else options
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", container_options=context.pop("muxer", None)) as container:
        stream = container.add_stream(codec, rate=rate, options=options)
        tick = Fraction(1, 1000) if times is not None else 1 / Fraction(rate)
        for number, picture in enumerate(pictures):
            frame = picture if isinstance(picture, av.VideoFrame) else av.VideoFrame.from_ndarray(picture, "rgb24")
            if not number:
                chosen = {"width": frame.width, "height": frame.height, "time_base": tick, "bit_rate": 2_000_000}
                for name, value in (chosen | context).items():
                    setattr(stream.codec_context, name, value)
                if prepare:
                    prepare(stream)
            frame.pts, frame.time_base = number if times is None else round(times[number] * 1000), tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def remux(source, target, loops=1):
    """Copy the picture track into another container, without encoding it again."""
    return concatenated([source] * loops, target)


def concatenated(sources, target):
    """Join the picture tracks of videos that were encoded alike, without encoding them again."""
    with av.open(str(target), "w") as output:
        stream, offset = None, 0
        for source in sources:
            with av.open(str(source)) as container:
                track, end = container.streams.video[0], 0
                stream = stream or output.add_stream_from_template(track)
                for packet in container.demux(track):
                    if packet.size:
                        end += packet.duration
                        packet.pts, packet.dts, packet.stream = packet.pts + offset, packet.dts + offset, stream
                        output.mux(packet)
                offset += end
    return target


def difference(first, second):
    """Mean absolute difference in grey levels, at the second's size."""
    first = cv2.resize(first, second.shape[1::-1], interpolation=cv2.INTER_AREA)
    return float(np.abs(cv2.GaussianBlur(first, (0, 0), 2).astype(int) - cv2.GaussianBlur(second, (0, 0), 2)).mean())


def restarted(path, parts, *, rate=5):
    """One recording whose clock is set anew for each of `parts`, a list of (start, seconds).

    No muxer writes that, so each part is written apart, and its packets are put after those of the one before.
    """
    fragments = "frag_keyframe+empty_moov+default_base_moof+frag_discont+skip_trailer"
    muxer, header_length = {
        ".flv": ({}, lambda data: 13),
        ".mkv": ({"live": "1"}, lambda data: data.index(b"\x1f\x43\xb6\x75")),  # up to the first cluster
        ".mp4": ({"movflags": fragments, "avoid_negative_ts": "disabled"}, lambda data: data.index(b"moof") - 4),
    }[path.suffix]
    whole = b""
    for seed, (start, seconds) in enumerate(parts):
        times = [start + number / rate for number in range(seconds * rate)]
        data = write_video(path, shot(seed, len(times), 96, 64, 1), rate=rate, times=times, muxer=muxer).read_bytes()
        whole += data[header_length(data) :] if whole else data
    path.write_bytes(whole)
    return path


def slide(seed, width=480, height=270):
    """Lines of text below a band, on one template."""
    random, picture = np.random.default_rng(seed), np.full((height, width, 3), 250, np.uint8)
    picture[:45] = (30, 60, 110)
    for line in range(random.integers(3, 7)):
        words = " ".join(
            random.choice(["frames", "of", "motion", "index", "shots", "and", "pixels"], random.integers(2, 6))
        )
        cv2.putText(picture, words, (25, 30 + 38 * line), 0, 0.6, (20,) * 3 if line else (255,) * 3, 1, cv2.LINE_AA)
    return picture


TRANSITIONS = {
    "dissolve": lambda old, new, share: cv2.addWeighted(old, 1 - share, new, share, 0),
    "fade": lambda old, new, share: cv2.convertScaleAbs(old if share < 0.5 else new, alpha=abs(1 - 2 * share)),
    "wipe": lambda old, new, share: np.where(np.linspace(0, 1, old.shape[1])[:, None] < share, new, old),
}


def transition(kind, old, new, frames):
    """Two shots, of which that many frames overlap."""
    old, new = list(old), list(new)
    kept, shares = len(old) - frames, np.arange(1, frames + 1) / (frames + 1)
    return [*old[:kept], *map(TRANSITIONS[kind], old[kept:], new, shares), *new[frames:]]


def _wandering(random, frames, turns):
    knots = random.random((frames // turns + 4, 2)).astype(np.float32)
    return cv2.resize(knots, (2, len(knots) * turns), interpolation=cv2.INTER_CUBIC)[:frames].clip(0, 1)


def fixed_camera(view, seed, frames, width=320, height=180):
    """One view, through which two squares wander by paths that never repeat."""
    background, random, side = scenery(view, width, height), np.random.default_rng([view, seed]), height // 4
    paths = [(_wandering(random, 2000, 30) * (width - side, height - side)).astype(int) for _ in range(2)]
    squares = [scenery(900 + number, side, side) for number in range(2)]
    for number in range(frames):
        picture = background.copy()
        for square, (x, y) in zip(squares, (path[number] for path in paths), strict=True):
            picture[y : y + side, x : x + side] = square
        yield picture


def handheld(seed, frames):
    """The same from a camera that drifts."""
    path = (_wandering(np.random.default_rng(seed), 2000, 50) * (80, 45)).astype(int)
    for picture, (x, y) in zip(fixed_camera(seed, 0, frames, 400, 225), path, strict=False):
        yield picture[y : y + 180, x : x + 320].copy()
