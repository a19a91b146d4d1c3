"""Files as cameras, editors and browsers really save them."""

import io
import struct
from itertools import chain

import av
import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from flobject_scale.errors import BadInputError
from flobject_scale.media import jpeg
from flobject_scale.media.extraction.piece import extract_piece
from flobject_scale.media.images import decode_image
from flobject_scale.media.video.timeline import survey
from flobject_scale.settings import Extract
from tests.support.films import shot
from tests.support.pictures import SCENE, as_hdr, assert_shows, first_picture, saved, write_video


def rows_of(data):
    file = io.BytesIO(data)
    return [row for piece in survey(file) for row in extract_piece(file, piece, Extract(size=180, quality=100)).rows]


@pytest.mark.parametrize("trailer", [b"", bytes(5000), b"SEFT\xff\xd8\xff\xe1" + bytes(range(256))], ids=len)
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
def test_a_whole_jpeg_needs_no_end_marker(options, trailer):
    data = saved(Image.fromarray(SCENE), "JPEG", **options)
    np.testing.assert_array_equal(decode_image(data[:-2] + trailer), decode_image(data))


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("share", [0.5, 0.98])
def test_part_of_a_jpeg_is_still_damaged(share, is_padded):
    data = saved(Image.fromarray(SCENE), "JPEG")
    with pytest.raises(BadInputError, match="damaged"):
        decode_image(data[: int(share * len(data))].ljust(len(data) * is_padded, b"\0"))


def swapped_profile():
    """sRGB's profile, with its red and blue primaries changed over, and under another name."""
    data = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    data = data.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    return data.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_an_icc_profile_is_applied(kind):
    assert_shows(decode_image(saved(Image.fromarray(SCENE[..., ::-1]), kind, icc_profile=swapped_profile())), SCENE)


def test_a_broken_profile_is_ignored():
    assert_shows(decode_image(saved(Image.fromarray(SCENE), "PNG", icc_profile=b"nonsense" * 30)), SCENE, within=0.1)


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
@pytest.mark.parametrize("kind", ["PNG", "HEIF"])
def test_an_hdr_still_is_tone_mapped(kind, transfer):
    signal = as_hdr(SCENE, transfer).reformat(format="rgb24", src_colorspace="BT2020").to_image()
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([9, transfer, 0, 1]))
    tags = {"color_primaries": 9, "transfer_characteristics": transfer, "save_nclx_profile": True, "quality": 95}
    assert_shows(decode_image(saved(signal, kind, **{"pnginfo": chunks} if kind == "PNG" else tags)), SCENE, within=5)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", [".png", ".tiff"])
@pytest.mark.parametrize("picture", [SCENE, SCENE[..., [1]]], ids=["colour", "grey"])
def test_few_bits_in_a_16_bit_picture(picture, suffix, bits):
    data = cv2.imencode(suffix, picture[..., ::-1].astype(np.uint16) << (bits - 8))[1].tobytes()
    assert_shows(decode_image(data), np.broadcast_to(picture, SCENE.shape).copy(), within=1.5)


def test_a_narrow_band_of_16_bits_is_stretched():
    assert np.ptp(decode_image(cv2.imencode(".png", 29_000 + 2 * SCENE[..., 1].astype(np.uint16))[1].tobytes())) == 255


@pytest.mark.parametrize("kind", ["WEBP", "PNG", "AVIF", "GIF"])
def test_an_animation_is_a_video(kind):
    first, *rest = map(Image.fromarray, chain.from_iterable(shot(seed, 8, 160, 90) for seed in range(3)))
    rows = rows_of(saved(first, kind, save_all=True, append_images=rest, duration=100))
    assert [(row["shot_start"], row["gap"]) for row in rows] == [(0, 0.1), (0.8, 0.1), (1.6, 0.1)]


@pytest.mark.parametrize(("size", "matrix"), [((1280, 720), "ITU709"), ((720, 576), "ITU601")])
def test_an_untagged_matrix_is_guessed_by_size(tmp_path, size, matrix):
    vivid = cv2.resize(cv2.convertScaleAbs(SCENE, alpha=2, beta=-130), size)
    planes = av.VideoFrame.from_ndarray(vivid, "rgb24").reformat(
        format="yuv420p", dst_colorspace=matrix, dst_color_range="MPEG"
    )
    path = write_video(tmp_path / "a.mp4", [av.VideoFrame.from_ndarray(planes.to_ndarray(), "yuv420p")])
    assert_shows(vivid, first_picture(path), within=2)


@pytest.mark.parametrize("matrix", [3, 8, 10, 11, 12, 13, 14])
def test_an_odd_matrix_gives_a_picture(tmp_path, matrix):
    frame = av.VideoFrame.from_ndarray(SCENE, "rgb24").reformat(format="yuv420p")
    path = write_video(tmp_path / "a.mp4", [frame], options={"crf": "4", "x264-params": ""}, colorspace=matrix)
    assert_shows(first_picture(path), SCENE, within=5)


def test_a_clean_aperture_is_cropped_to(tmp_path):
    wide = np.pad(SCENE, ((10, 10), (60, 60), (0, 0)), "reflect")
    data = write_video(tmp_path / "a.mov", [wide], sample_aspect_ratio=1).read_bytes()
    clap = struct.pack(">I4s8I", 40, b"clap", 320, 1, 180, 1, 0, 1, 0, 1)
    for box in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):  # they follow the pictures
        at = data.rindex(box) - 4
        data = data[:at] + (int.from_bytes(data[at : at + 4]) + len(clap)).to_bytes(4) + data[at + 4 :]
    at = data.rindex(b"avcC") - 4
    assert_shows(jpeg.decode(rows_of(data[:at] + clap + data[at:])[0]["image"]), SCENE)


@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [("a.webm", "libvpx-vp9", "yuva420p"), ("a.mov", "prores_ks", "yuva444p10le"), ("a.mov", "qtrle", "argb")],
)
def test_transparency_in_video_is_white(tmp_path, name, codec, pixels):
    alpha = cv2.circle(np.zeros((180, 320), np.uint8), (160, 90), 70, 255, -1)
    frame = av.VideoFrame.from_ndarray(np.dstack([SCENE, alpha]), "rgba")
    path = write_video(tmp_path / name, [frame], codec=codec, options={}, pix_fmt=pixels)
    assert_shows(first_picture(path), np.where(alpha[..., None], SCENE, np.uint8(255)))


def test_a_progressive_jpeg_that_lacks_whole_scans_is_damaged():
    data = saved(Image.fromarray(SCENE), "JPEG", progressive=True)
    with pytest.raises(BadInputError, match="damaged"):
        decode_image(data[: data.rindex(b"\xff\xc4")])


@pytest.mark.parametrize(("suffix", "channels"), [(".png", 4), (".png", 3), (".ppm", 3)])
def test_ten_bits_of_colour_with_a_hot_pixel(suffix, channels):
    values = np.dstack([SCENE[..., ::-1].astype(np.uint16) * 4, np.full(SCENE.shape[:2], 65535, np.uint16)])
    values[0, 0] = 65535
    assert_shows(decode_image(cv2.imencode(suffix, values[..., :channels])[1].tobytes()), SCENE, within=1.5)
