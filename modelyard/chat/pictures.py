"""The pictures in messages: how they are named, how large they may be, and how their bytes are opened.

A message names a picture by a URL. On the wire that is a `data:` URL, which holds the file. In anything that is stored
it is `picture:SHA256`, the hash of the file, and an artifact keeps the file at `pictures/SHA256`.
"""

import base64
import hashlib
import io
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

from modelyard.chat.messages import PicturePart, message_text
from modelyard.core.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PICTURE_BYTES = 20 * 2**20
MAX_PICTURE_PIXELS = 64_000_000
PICTURES_FOLDER = "pictures"
PLACEHOLDER = "<image>"
"""Stands for a picture in a text, both in datasets and where people are shown one."""

# Pillow reads many more formats, and hands some of them to other programs, so it is only offered these.
_SIGNATURES = {
    "PNG": rb"\x89PNG",
    "JPEG": rb"\xff\xd8\xff",
    "WEBP": rb"RIFF.{4}WEBP",
    "GIF": rb"GIF8",
    "BMP": rb"BM",
    "TIFF": rb"II[*+]\x00|MM\x00[*+]",
}
_REFERENCE = re.compile(r"picture:([0-9a-f]{64})")
_DATA_HEADER = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_ORIENTATION = 0x0112
_TURNED_BY_A_QUARTER = (5, 6, 7, 8)

AnyMessage = TypeVar("AnyMessage", bound=Mapping[str, Any])


class PictureError(InputError):
    """A picture is missing, broken or too large."""


# Pictures in messages. These functions also accept messages that have not been validated.


def picture_part(url: str) -> PicturePart:
    return {"type": "image_url", "image_url": {"url": url}}


def part_url(part: object) -> str | None:
    """The URL of a part that is a picture, and None for any other part."""
    if not isinstance(part, dict) or part.get("type") != "image_url":
        return None
    given = part.get("image_url")
    url = given.get("url") if isinstance(given, dict) else given
    return url if isinstance(url, str) else None


def picture_urls(messages: Iterable[Mapping[str, Any]]) -> list[str]:
    """The URL of each picture, in order. A picture that is shown twice is listed twice."""
    contents = (content for message in messages if isinstance(content := message.get("content"), list))
    return [url for content in contents for part in content if (url := part_url(part)) is not None]


def replace_pictures(messages: Iterable[AnyMessage], replace: Callable[[str], str]) -> list[AnyMessage]:
    """The messages with each picture's URL passed through `replace`. Those that were given are not changed."""

    def replaced(part: Any) -> Any:
        if (url := part_url(part)) is None:
            return part
        options = part["image_url"] if isinstance(part["image_url"], dict) else {}
        return part | {"image_url": options | {"url": replace(url)}}

    return [
        cast(AnyMessage, {**message, "content": [replaced(part) for part in message["content"]]})
        if picture_urls([message])
        else message
        for message in messages
    ]


def shown_text(turn: Mapping[str, Any]) -> str:
    """A turn's text for people to read, with `<image>` where it has a picture."""
    if not picture_urls([turn]):
        return message_text(turn)
    marked = [{"type": "text", "text": PLACEHOLDER} if part_url(part) else part for part in turn["content"]]
    return message_text({"content": marked})


# The two kinds of URL


def picture_reference(data: bytes) -> str:
    return f"picture:{hashlib.sha256(data).hexdigest()}"


def referenced_hash(url: str) -> str | None:
    """The hash in a `picture:` URL, which is safe to use as a file's name. None for any other URL."""
    match = _REFERENCE.fullmatch(url)
    return match[1] if match else None


def data_url(data: bytes) -> str:
    return f"data:{media_type(data)};base64,{base64.b64encode(data).decode()}"


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data_url(url: str, name: str = "The picture") -> bytes:
    """The file in a `data:` URL. Here and below, `name` is what an error calls the picture."""
    if not (header := _DATA_HEADER.match(url)):
        raise PictureError(f"{name} must be a base64 data URL, such as data:image/png;base64,iVBOR...")
    # Some encoders break their lines, which adds a few characters in a hundred.
    if len(url) > 2 * MAX_PICTURE_BYTES:
        check_file_size(len(url) * 3 // 4, name)
    encoded = "".join(url[header.end() :].split()).rstrip("=")
    check_file_size(len(encoded) * 3 // 4, name)
    try:
        return base64.b64decode(encoded + "=" * (-len(encoded) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise PictureError(f"{name} is not valid base64. Encode the whole file again.") from None


def stored_url(url: str) -> str:
    """The `picture:` URL of the file in a data URL. Any other URL, and one that is broken, stays as it is."""
    try:
        return picture_reference(read_data_url(url)) if is_data_url(url) else url
    except PictureError:
        return url


# A picture's file


def check_file_size(size: int, name: str = "The picture") -> None:
    if size > MAX_PICTURE_BYTES:
        raise PictureError(
            f"{name} takes {size / 2**20:,.1f} MB, and the limit is {MAX_PICTURE_BYTES // 2**20} MB. Scale it down."
        )


def media_type(data: bytes) -> str:
    """The type that a file's first bytes show, such as `image/png`."""
    kind = next((kind for kind, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)
    return f"image/{kind.lower()}" if kind else "application/octet-stream"


def picture_size(data: bytes, name: str = "The picture") -> tuple[int, int]:
    """The width and height of the upright picture. This checks the limits, and does not decode the pixels."""
    picture = _read_header(data, name)
    return (picture.height, picture.width) if _orientation(picture) in _TURNED_BY_A_QUARTER else picture.size


def open_picture(data: bytes, name: str = "The picture") -> "Image":
    """The picture as a person sees it: upright, in RGB, and on white where it is transparent."""
    from PIL import Image

    picture = _read_header(data, name)
    try:
        picture = _upright(picture)
        if picture.mode.startswith("I;16"):
            # Pillow's own conversion clips at 255, which would turn a 16-bit scan white.
            picture = picture.convert("I").point(lambda value: value * (1 / 257)).convert("L")
        if picture.has_transparency_data:
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        picture = picture.convert("RGB")
    except Exception as error:  # Pillow's decoders raise many kinds of error
        raise PictureError(f"{name} is damaged ({error}). Save it again, as PNG or JPEG.") from None
    # Without its EXIF data, no library that reads the picture later can turn it a second time.
    picture.info = {}
    return picture


def _upright(picture: "Image") -> "Image":
    from PIL.Image import Transpose

    turns = {
        2: Transpose.FLIP_LEFT_RIGHT,
        3: Transpose.ROTATE_180,
        4: Transpose.FLIP_TOP_BOTTOM,
        5: Transpose.TRANSPOSE,
        6: Transpose.ROTATE_270,
        7: Transpose.TRANSVERSE,
        8: Transpose.ROTATE_90,
    }
    turn = turns.get(_orientation(picture))
    picture.load()
    return picture if turn is None else picture.transpose(turn)


def _orientation(picture: "Image") -> Any:
    from PIL.Image import Image

    if picture.format == "TIFF":  # Pillow turns these itself
        return None
    try:
        # A PNG's own method would decode the pixels, to look for EXIF data behind them.
        return Image.getexif(picture).get(_ORIENTATION)
    except Exception:  # a viewer shows a photo with broken EXIF data as it is stored
        return None


def _read_header(data: bytes, name: str) -> "Image":
    from PIL import Image

    check_file_size(len(data), name)
    too_large = PictureError(f"{name} has over {MAX_PICTURE_PIXELS:,} pixels, the limit. Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            picture = Image.open(io.BytesIO(data), formats=list(_SIGNATURES))
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception:
        raise PictureError(
            f"{name} is not a PNG, JPEG, WebP, GIF, BMP or TIFF file, or is damaged. Save it as PNG or JPEG."
        ) from None
    if picture.width * picture.height > MAX_PICTURE_PIXELS:
        raise too_large
    return picture
