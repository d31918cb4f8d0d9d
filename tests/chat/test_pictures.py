import base64
import io
import struct
import zlib

import pytest
from PIL import Image, ImageFile

from modelyard.chat import pictures
from modelyard.chat.pictures import PictureError, open_picture, picture_part, picture_size


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def png_that_claims(width, height):
    data = saved(Image.new("1", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photo_is_turned_as_its_exif_says(kind):
    upright = Image.new("RGB", (32, 64), "white")
    upright.paste("black", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = 6
    data = saved(upright.transpose(Image.Transpose.ROTATE_90), kind, exif=exif)

    opened = open_picture(data)
    assert opened.size == picture_size(data) == (32, 64)
    assert max(opened.getpixel((4, 4))) < 30 < 220 < min(opened.getpixel((28, 4)))
    assert not opened.getexif()
    assert pictures.data_url(data).startswith(f"data:image/{kind.lower()};base64,")


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, (255, 255, 255)),
        ("LA", (0, 128), "PNG", {}, (127, 127, 127)),
        ("P", 0, "GIF", {"transparency": 0}, (255, 255, 255)),
        ("L", 90, "PNG", {}, (90, 90, 90)),
        ("I;16", 128 * 257, "PNG", {}, (128, 128, 128)),
        ("I;16B", 128 * 257, "TIFF", {}, (128, 128, 128)),
        ("CMYK", (0, 255, 255, 0), "JPEG", {}, (255, 0, 0)),
    ],
)
def test_any_kind_of_pixel_becomes_the_colour_that_a_person_sees(mode, colour, kind, options, expected):
    opened = open_picture(saved(Image.new(mode, (8, 8), colour), kind, **options))
    assert opened.getpixel((4, 4)) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("side", [9_000, 12_000, 60_000])
def test_too_many_pixels_are_refused_before_they_are_decoded(side, monkeypatch):
    data = png_that_claims(side, side)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    for read in (picture_size, open_picture):
        with pytest.raises(PictureError, match=r"scan\.png has over 64,000,000 pixels"):
            read(data, "scan.png")


def test_a_broken_file_is_named():
    whole = saved(Image.effect_noise((64, 64), 50))
    with pytest.raises(PictureError, match=r"a\.png is damaged"):
        open_picture(whole[: len(whole) // 2], "a.png")
    with pytest.raises(PictureError, match=r"a\.eps is not a PNG"):
        open_picture(saved(Image.new("L", (8, 8)), "EPS"), "a.eps")


def test_data_urls_are_read_as_clients_write_them():
    data = saved(Image.effect_noise((16, 16), 50))
    for encoded in (base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")):
        assert pictures.read_data_url("data:image/png;base64," + encoded.decode()) == data
    for url, error in {
        "data:image/png;base64,?!": "not valid base64",
        "picture:0": "must be a base64 data URL",
        "data:image/png;base64," + "A" * 29_000_000: "the limit is 20 MB",
    }.items():
        with pytest.raises(PictureError, match=error):
            pictures.read_data_url(url)


def test_pictures_are_replaced_in_a_copy():
    messages = [
        {"role": "system", "content": "Read."},
        {"role": "user", "content": [picture_part("a"), {"type": "text", "text": "b"}, picture_part("c")]},
    ]
    assert pictures.picture_urls(pictures.replace_pictures(messages, str.upper)) == ["A", "C"]
    assert pictures.picture_urls(messages) == ["a", "c"]
    assert pictures.referenced_hash(pictures.picture_reference(b"")).startswith("e3b0c442")
    assert pictures.referenced_hash("picture:../secret") is None
