"""Fits the network that finds overlaid text, to lines that it draws on photographs and frames.

It writes text.npz here; the package's copy is in `flobject_scale/vision`. It needs Debian's packages of the
fonts in `FAMILIES`.
"""

import re
from collections import deque
from functools import cache
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import nn

from benchmarks.common import data, decoded, sized
from flobject_scale.media import jpeg
from flobject_scale.vision import CELL
from flobject_scale.vision.picture import resized, scaled, working_size
from flobject_scale.vision.text import STRIDES, network_input

STEPS = sized(16000, 3)
BATCH = 22  # new examples a step
REPEATS = 4  # and earlier ones without text, which looked most like it
UNSURE = (25, 110)  # of 255. A cell that a line covers by this much may count as either
HEIGHT, WIDTH = 112, 176  # of an example
SIDES = (2, 3, 3, 3, 3)  # of each layer's filters
CHANNELS = (20, 16, 32, 48, 32, 32)
INPUT_SCALE = 64
FONT_PIXELS = 40  # at which lines are drawn, before they are scaled
FAMILIES = ("comic-neue", "dejavu", "freefont", "liberation", "open-sans", "roboto", "wqy")
PHOTOGRAPHS = ("siftflow-lmo/images", "ecssd/images", "annotations/voc100", "camvid/train", "willow")
VIDEOS = ("motion-masks/videos/[cds]*", "clips/people/[cdimo]*", "mot/*.mp4")
WORDS = re.findall(r"[A-Za-z0-9][\w'.,:?!-]*", (Path(__file__).parents[1] / "docs/videos.md").read_text())
COLOURS = [(255, 255, 255)] * 7 + [(255, 255, 0), (0, 0, 0)] * 2 + [(255, 0, 0), (0, 255, 0), (0, 255, 255)]


@cache
def font_files():
    return sorted(path for path in Path("/usr/share/fonts").rglob("*.[to]t[fc]") if path.parent.name in FAMILIES)


def words(random, count):
    first = random.integers(len(WORDS) - count)
    text = " ".join(WORDS[first : first + count])
    if random.random() < 0.1:
        text += " {:02}:{:02}:{:02}".format(*random.integers(60, size=3))
    return text.upper() if random.random() < 0.3 else text


def drawn_line(random):
    """The ink of one line of text, from 0 to 255, cropped to its bounds."""
    text = words(random, random.integers(2, 9))
    canvas = np.zeros((2 * FONT_PIXELS, 30 * FONT_PIXELS), np.uint8)
    if random.random() < 0.15 or not font_files():
        cv2.putText(canvas, text, (4, 55), int(random.integers(8)), 1.3, 255, int(random.integers(1, 5)), cv2.LINE_AA)
    else:
        family = random.choice(sorted({path.parent for path in font_files()}))
        path = random.choice([path for path in font_files() if path.parent == family])
        if "wqy" in path.name:  # it has Chinese
            text = "".join(map(chr, random.integers(0x4E00, 0x9FA0, random.integers(4, 16))))
        image = Image.fromarray(canvas)
        ImageDraw.Draw(image).text((4, 8), text, 255, ImageFont.truetype(path, FONT_PIXELS))
        canvas = np.array(image)
    left, top, width, height = cv2.boundingRect(canvas)
    return canvas[top : top + height, left : left + width].copy()


def backgrounds():
    """Lists of pictures with no overlaid text, one for each data set. Nothing is from the test sets."""
    sets = [
        [cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) for path in sorted(data(name).rglob("*.jpg"))[: sized(None, 3)]]
        for name in PHOTOGRAPHS
    ]
    for pattern in VIDEOS:
        videos = sorted(data("").glob(pattern))[: sized(None, 1)]
        sets.append([frame for video in videos for frame in islice(decoded(video), 0, 200, 12)])
    return [[resized(image, *working_size(*image.shape[1::-1], 256)) for image in images] for images in sets if images]


def some_colour(random):
    return COLOURS[random.integers(len(COLOURS))] if random.random() < 0.75 else random.integers(256, size=3)


def paint(picture, opacity, colour):
    """Blend a colour into a picture in place, by an opacity from 0 to 255 for each pixel."""
    share = opacity.astype(np.float32) / 255
    flat = cv2.merge([np.full(opacity.shape, level, np.uint8) for level in colour])
    cv2.blendLinear(flat, picture, share, 1 - share, dst=picture)


def background_crop(random, sets):
    sizes = np.sqrt([len(pictures) for pictures in sets])
    pictures = sets[random.choice(len(sets), p=sizes / sizes.sum())]
    picture = pictures[random.integers(len(pictures))]
    zoom = random.uniform(0.7, 1.5)
    height, width = round(HEIGHT / zoom), round(WIDTH / zoom)
    top, left = (random.integers(max(spare, 1)) for spare in np.subtract(picture.shape[:2], (height, width)))
    crop = cv2.resize(picture[top : top + height, left : left + width], (WIDTH, HEIGHT))
    if random.random() < 0.5:
        crop = cv2.flip(crop, 1)
    if random.random() < 0.15:
        crop = cv2.cvtColor(crop, cv2.COLOR_RGB2BGR)
    if random.random() < 0.06:  # a plain ground
        return cv2.addWeighted(crop, random.uniform(0, 0.1), crop, 0, random.choice([0, 235, random.uniform(0, 255)]))
    if random.random() < 0.5:
        return crop
    return cv2.addWeighted(crop, random.uniform(0.5, 1.7), crop, 0, random.uniform(-50, 30))


def add_shapes(random, picture):
    """Draw what is sharp and plain as letters are, but is no text: bars, a grid, or a few figures."""
    ink = np.zeros((HEIGHT, WIDTH), np.uint8)
    if random.random() < 0.4:
        top, left = random.integers(HEIGHT - 10), random.integers(WIDTH // 2)
        area = ink[top : top + random.integers(8, 90), left:]
        period = random.integers(4, 20)
        area[:, np.arange(area.shape[1]) % period < random.integers(1, period - 1)] = 255
        area[:: random.integers(6, 60)] = random.choice([0, 255])
    else:
        for _ in range(random.integers(1, 5)):
            x, y, other_x, other_y = random.integers((WIDTH, HEIGHT) * 2).tolist()
            thickness = int(random.choice([-1, 1, 2, 3]))
            cv2.circle(ink, (x, y), int(random.integers(3, 25)), 255, thickness, cv2.LINE_AA)
            draw = cv2.line if random.random() < 0.5 else cv2.rectangle
            draw(ink, (x, other_y), (other_x, y), 255, abs(thickness), cv2.LINE_AA)
    paint(picture, ink, some_colour(random))


def add_text(random, picture, lines):
    """Draw one line or many, perhaps with a box, an outline or a shadow. Return where the lines are."""
    ink, covered, box = np.zeros((3, HEIGHT, WIDTH), np.uint8)
    pixels = np.exp(random.uniform(np.log(7), np.log(28 if random.random() < 0.8 else 80)))
    count = random.choice([1, 1, 1, 2, 2, 3, 12])
    top = int(random.uniform(-0.2 * pixels, max(HEIGHT - count * pixels, 5)))
    left = int(random.uniform(-0.4, 0.5) * WIDTH)
    spacing = random.uniform(1.05, 1.7)
    margin = round(random.uniform(0.1, 0.8) * pixels)
    for _ in range(count):
        line = lines[random.integers(len(lines))]
        line = scaled(line[:, : int(1.5 * WIDTH * FONT_PIXELS / pixels)], pixels / FONT_PIXELS)
        ink |= cv2.warpAffine(line, np.array([[1.0, 0, left], [0, 1, top]]), (WIDTH, HEIGHT))
        right, bottom = left + line.shape[1], top + len(line)
        cv2.rectangle(covered, (left, top), (right, bottom), 255, -1)
        cv2.rectangle(box, (left - margin, top - margin), (right + margin, bottom + margin), 255, -1)
        top += round(spacing * pixels)
        if top >= HEIGHT:
            break
    colour = some_colour(random)
    contrasting = (0, 0, 0) if np.mean(colour) > 80 else (255, 255, 255)
    style = random.random()
    if style < 0.25:
        paint(picture, box * random.uniform(0.3, 1), contrasting if style < 0.17 else random.integers(256, size=3))
    elif style < 0.45:
        side = 3 if pixels < 25 else 5
        paint(picture, cv2.dilate(ink, np.ones((side, side), np.uint8)) * random.uniform(0.5, 1), contrasting)
    elif style < 0.55:
        paint(picture, np.roll(ink, random.integers(1, 3), (0, 1)), contrasting)
    paint(picture, ink * min(random.uniform(0.55, 2.5), 1), colour)
    return covered


def degraded(random, picture):
    """Soften, dim and compress a picture, as an encoder might, and then compress it as the store does."""
    if random.random() < 0.35:
        picture = cv2.GaussianBlur(picture, (5, 5), random.uniform(0.4, 0.9))
    if random.random() < 0.1:
        picture = cv2.convertScaleAbs(picture, alpha=random.uniform(0.4, 1))
    return jpeg.decode(jpeg.encode(picture, int(min(random.uniform(25, 130), 90))))


def example(random, sets, lines):
    """A network's input, and the share of each of its cells that lines of text cover."""
    picture = background_crop(random, sets)
    if random.random() < 0.12:
        add_shapes(random, picture)
    covered = add_text(random, picture, lines) if random.random() < 0.5 else np.zeros((HEIGHT, WIDTH), np.uint8)
    return network_input(degraded(random, picture)), resized(covered, WIDTH // CELL, HEIGHT // CELL)


def new_network():
    layers = []
    for side, stride, inputs, outputs in zip(SIDES, STRIDES, CHANNELS, CHANNELS[1:], strict=False):
        padding = nn.ReplicationPad2d(((side - 1) // 2, side // 2) * 2)
        layers += [padding, nn.Conv2d(inputs, outputs, side, stride, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    with torch.no_grad():  # the first filters start blind to brightness, which would drown the edges
        layers[1].weight[:, :16] -= layers[1].weight[:, :16].mean((1, 2, 3), keepdim=True)
    return nn.Sequential(*layers, nn.Conv2d(CHANNELS[-1], 4, 1), nn.PixelShuffle(2))


def arrays_of(network):
    """The weights as the package reads them, with the batch norms and the input's scale folded in."""
    arrays = {"out": network[-2].weight[:, :, 0, 0].T, "out.bias": network[-2].bias}
    for number in range(len(STRIDES)):
        layer = nn.utils.fuse_conv_bn_eval(*network[4 * number + 1 : 4 * number + 3])
        arrays[f"{number}"] = layer.weight.permute(2, 3, 1, 0)
        arrays[f"{number}.bias"] = layer.bias
    arrays["0"] = arrays["0"] / INPUT_SCALE
    arrays["0.bias"] = arrays["0.bias"] - 128 * arrays["0"].sum((0, 1, 2))
    return {name: array.detach().contiguous().numpy() for name, array in arrays.items()}


def main():
    cv2.setNumThreads(1)
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    sets = backgrounds()
    lines = [drawn_line(random) for _ in range(sized(3000, 10))]
    network = new_network().to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 8e-3, total_steps=STEPS, pct_start=0.1)
    losses, hard = [], deque(maxlen=3000)
    for step in range(1, STEPS + 1):
        examples = [example(random, sets, lines) for _ in range(BATCH)]
        examples += [hard[random.integers(len(hard))] for _ in range(REPEATS) if hard]
        inputs, covered = (torch.from_numpy(np.stack(arrays)).float() for arrays in zip(*examples, strict=True))
        with torch.autocast("cpu"):
            logits = network((inputs.permute(0, 3, 1, 2) - 128) / INPUT_SCALE)[:, 0].float()
        is_text = covered > UNSURE[1]
        is_sure = is_text | (covered < UNSURE[0])
        loss = nn.functional.binary_cross_entropy_with_logits(logits, is_text.float(), is_sure.float())
        false_text = logits.detach().sigmoid().square().sum((1, 2)) * (covered.sum((1, 2)) == 0)
        hard.append(examples[false_text[:BATCH].argmax()])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        losses.append(loss.item())
        if step % 250 == 0 or step == STEPS:
            print(f"step {step}: loss {np.mean(losses[-250:]):.4f}", flush=True)
            np.savez("text.npz", **arrays_of(network.eval()))
            network.train()


if __name__ == "__main__":
    main()
