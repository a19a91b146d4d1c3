"""Every ordinary file gives the picture that a player shows."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from av.video.reformatter import ColorRange
from PIL import Image

from flobject_scale.errors import BadInputError
from flobject_scale.media.extraction.piece import extract_piece
from flobject_scale.media.images import decode_binary_mask, decode_class_mask, decode_grey_mask, decode_image
from flobject_scale.media.pieces import Piece
from flobject_scale.settings import Extract
from tests.support.films import difference, shot
from tests.support.pictures import SCENE, as_hdr, assert_shows, first_picture, saved, write_video


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_rotation_and_mirroring(tmp_path, quarters, mirror):
    path = write_video(
        tmp_path / "a.mp4", [SCENE], prepare=lambda s: s.set_display_rotation(90 * quarters, hflip=mirror)
    )
    assert_shows(first_picture(path), np.rot90(SCENE, quarters)[:, :: -1 if mirror else 1].copy())


def test_anamorphic_pixels(tmp_path):
    path = write_video(tmp_path / "a.mp4", [SCENE[:, ::2].copy()], sample_aspect_ratio=Fraction(2))
    assert_shows(first_picture(path), SCENE)


def test_interlaced_video_shows_one_field(tmp_path):
    grey = SCENE[..., [1, 1, 1]]
    woven = np.repeat(grey, 2, axis=0).repeat(2, axis=1)
    woven[1::2] = np.roll(woven[1::2], 40, axis=1)
    picture = first_picture(write_video(tmp_path / "a.mkv", [woven] * 2, options={"flags": "+ildct+ilme"}))
    assert min(difference(picture, field) for field in (grey, np.roll(grey, 20, axis=1))) < 2


@pytest.mark.parametrize("pixels", ["yuv420p", "yuv420p10le", "yuv444p"])
@pytest.mark.parametrize("levels", [ColorRange.MPEG, ColorRange.JPEG])
def test_depths_and_ranges(tmp_path, pixels, levels):
    frame = av.VideoFrame.from_ndarray(SCENE, "rgb24").reformat(
        format=pixels, dst_colorspace="ITU709", dst_color_range=levels
    )
    path = write_video(tmp_path / "a.mp4", [frame], pix_fmt=pixels, color_range=levels, colorspace=1)
    assert_shows(first_picture(path), SCENE, within=2.5)


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
def test_hdr_looks_like_its_sdr_version(tmp_path, transfer):
    tags = {"pix_fmt": "yuv420p10le", "color_trc": transfer, "color_primaries": 9, "colorspace": 9}
    assert_shows(first_picture(write_video(tmp_path / "a.mp4", [as_hdr(SCENE, transfer)], **tags)), SCENE, within=4)


def test_bars_are_cropped_before_scaling(tmp_path):
    path = write_video(tmp_path / "a.mp4", [np.pad(SCENE, ((50, 50), (0, 0), (0, 0)))])
    assert first_picture(path).shape[0] == 180
    assert_shows(first_picture(path), SCENE, within=4)


def test_a_change_of_resolution_in_mid_stream(tmp_path):
    parts = [write_video(tmp_path / f"{w}.ts", shot(w, 50, w, h)).read_bytes() for w, h in ((320, 180), (160, 120))]
    rows = extract_piece(io.BytesIO(b"".join(parts)), Piece(), Extract(size=120)).rows
    assert [(row["time"], row["width"]) for row in rows] == [(0, 213), (1, 213), (2, 160), (3, 160)]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF"])
def test_images_are_turned_upright(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert_shows(
        decode_image(
            saved(Image.fromarray(np.rot90(SCENE)), kind, exif=exif.tobytes(), quality=90)
            if kind != "TIFF"
            else saved(Image.fromarray(np.rot90(SCENE)), kind, exif=exif)
        ),
        SCENE,
    )


def test_image_modes():
    colour = Image.fromarray(SCENE)
    grey = np.asarray(colour.convert("L").convert("RGB"))
    deep = Image.fromarray(grey[..., 0].astype(np.uint16) * 257)
    assert_shows(decode_image(saved(colour.convert("CMYK"), "JPEG", quality=95)), SCENE)
    assert_shows(decode_image(saved(colour.convert("L"), "PNG")), grey, within=0.1)
    assert_shows(decode_image(saved(deep, "PNG")), grey, within=0.1)
    assert_shows(decode_image(saved(deep, "TIFF")), grey, within=0.1)
    colour.putalpha(128)
    assert_shows(decode_image(saved(colour, "PNG")), SCENE // 2 + 127, within=1)


def test_too_many_pixels_are_refused_from_the_header():
    data = bytearray(saved(Image.fromarray(SCENE), "BMP"))
    data[18:26] = (17_000).to_bytes(4, "little") * 2
    with pytest.raises(BadInputError, match="over the limit"):
        decode_image(bytes(data))


def test_8k_video_passes_and_far_larger_is_refused():
    def header(width, height):
        return f"YUV4MPEG2 W{width} H{height} F25:1 Ip C420jpeg\nFRAME\n".encode()

    eight_k = io.BytesIO(header(7680, 4320) + bytes(7680 * 4320 * 3 // 2))
    assert len(extract_piece(eight_k, Piece(), Extract()).rows) == 1
    with pytest.raises(BadInputError, match="over the limit"):
        extract_piece(io.BytesIO(header(16000, 9000)), Piece(), Extract())


@pytest.mark.parametrize("name", ["avi", "mov", "mkv"])
def test_a_size_that_the_decoder_refuses_is_over_the_limit_too(tmp_path, name):
    picture = saved(Image.fromarray(SCENE), "JPEG")
    size = picture.index(b"\xff\xc0") + 5  # in the frame header
    packet = av.Packet(picture[:size] + (9000).to_bytes(2) + (12000).to_bytes(2) + picture[size + 4 :])
    with av.open(tmp_path / f"a.{name}", "w") as container:
        packet.stream = container.add_stream("mjpeg", rate=25, width=12000, height=9000, pix_fmt="yuvj420p")
        packet.pts, packet.dts, packet.time_base = 0, 0, Fraction(1, 25)
        container.mux(packet)
    with pytest.raises(BadInputError, match="12000x9000 is over the limit"):
        first_picture(tmp_path / f"a.{name}")


@pytest.mark.parametrize("decode", [decode_image, decode_binary_mask, decode_class_mask, decode_grey_mask])
def test_images_and_masks_are_refused_alike(decode):
    whole = saved(Image.fromarray(SCENE[..., 0]), "PNG")
    huge = bytearray(saved(Image.fromarray(SCENE), "BMP"))
    huge[18:26] = (17_000).to_bytes(4, "little") * 2
    for data, words in (
        (b"", "the file is empty"),
        (whole[: len(whole) // 2], "damaged"),
        (bytes(huge), "over the limit of 250,000,000 pixels"),
        (saved(Image.fromarray(SCENE[..., 0]), "PCX"), "not an image in a supported format"),
    ):
        with pytest.raises(BadInputError, match=words):
            decode(data)


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA"])
def test_a_black_and_white_mask_reads_in_any_mode(mode):
    white = np.eye(8, dtype=bool)
    data = saved(Image.fromarray(white).convert("L").convert(mode), "PNG")
    np.testing.assert_array_equal(decode_binary_mask(data), white)
    np.testing.assert_array_equal(decode_grey_mask(data), 255 * white)
    np.testing.assert_array_equal(decode_class_mask(data), 255 * white)


@pytest.mark.parametrize(("kind", "words"), [("JPEG", "is a JPEG"), ("PNG", "needs --classes")])
def test_a_class_mask_must_hold_exact_ids(kind, words):
    with pytest.raises(BadInputError, match=words):
        decode_class_mask(saved(Image.fromarray(SCENE), kind))
