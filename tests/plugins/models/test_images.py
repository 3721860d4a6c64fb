import struct

import numpy as np
import pytest
from PIL import Image

import qplug

RAMP = np.array([[0, 0.2, 0.6, 1]])


def read(folder, count=None):
    return [each.image for each in qplug.read_images(qplug.Settings(data=str(folder), samples=count))]


def greys(folder):
    (image,) = read(folder)
    return np.asarray(image)[0, :, 0].tolist()


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        *((f"a.{suffix}", "<u2", 65535) for suffix in ("png", "tif", "ppm", "pgm")),
        ("a.tif", ">u2", 65535),
        ("a.tif", "float32", 1),
    ],
)
def test_deep_grey_keeps_its_brightness(tmp_path, name, dtype, white):
    Image.fromarray((RAMP * white).astype(dtype)).save(tmp_path / name)
    assert greys(tmp_path) == [0, 51, 153, 255]


def test_a_file_that_names_its_own_white(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 4 1 1000\n" + struct.pack(">4H", 0, 200, 600, 1000))
    assert greys(tmp_path) == [0, 51, 153, 255]


@pytest.mark.parametrize(
    ("bits", "zero_is_black", "pixels"),
    [(12, 1, bytes.fromhex("000333999fff")), (16, 0, bytes.fromhex("ffffcccc66660000"))],
)
def test_tiffs_of_twelve_bits_and_negatives(tmp_path, bits, zero_is_black, pixels):
    tags = {256: 4, 257: 1, 258: bits, 262: zero_is_black, 273: 8, 279: len(pixels)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + len(pixels))
    (tmp_path / "a.tif").write_bytes(header + pixels + struct.pack("<H", len(tags)) + entries + bytes(4))
    assert greys(tmp_path) == [0, 51, 153, 255]


@pytest.mark.parametrize(("dtype", "white"), [("int32", 65535), ("float32", 255), ("float32", np.nan)])
def test_an_image_with_no_known_white_is_refused(tmp_path, dtype, white):
    Image.fromarray((RAMP * white).astype(dtype)).save(tmp_path / "a.tif")
    with pytest.raises(qplug.UsageError, match=r"a\.tif: .*save it with 8 or 16 unsigned bits"):
        read(tmp_path)


def test_linked_folders_are_read_once_and_in_order(tmp_path):
    for shade, name in enumerate(["data/a/z.png", "data/a.png", "elsewhere/a.png", "data/c.png"]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1), shade).save(tmp_path / name)
    for link, target in {"data/b": "elsewhere", "data/d": "elsewhere", "elsewhere/back": "data"}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert [image.getpixel((0, 0))[0] for image in read(tmp_path / "data")] == [0, 1, 2, 3]
    (tmp_path / "data/e").symlink_to(tmp_path / "unmounted")
    assert len(read(tmp_path / "data", 4)) == 4
    with pytest.raises(qplug.UsageError, match=r"the link .*data/e leads nowhere"):
        read(tmp_path / "data")
