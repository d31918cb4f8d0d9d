"""A dataset's first rows as people are shown them: a table of shortened texts, and small copies of the pictures."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from modelyard.chat.pictures import open_picture, shown_text
from modelyard.datasets.pictures import pictures_of
from modelyard.datasets.turns import is_trained

if TYPE_CHECKING:
    from PIL.Image import Image

PREVIEW_ROWS = 5
PREVIEW_PICTURE = "preview.png"
_CHARACTERS = 300
_PICTURES_A_ROW = 4
_SIDE, _GAP, _CAPTION = 192, 8, 16  # pixels


def preview(row: Mapping[str, Any]) -> dict[str, str]:
    if "messages" in row:
        roles = [turn["role"] for turn in row["messages"]]
        reply = next(at for at in range(roles.index("user"), len(roles)) if is_trained(row["messages"][at]))
        row = {
            "prompt": row["messages"][:reply],
            "reply": row["messages"][reply : reply + 1],
            "turns": len(roles),
        }
    return {column: _shortened(value) for column, value in row.items() if column != "tools"}


def _shortened(value: Any) -> str:
    if isinstance(value, list):
        calls = (call["function"] for call in value[-1].get("tool_calls", []))
        value = shown_text(value[-1]) + "".join(f"{call['name']}({call['arguments']})" for call in calls)
    text = str(value)
    return text if len(text) <= _CHARACTERS else text[: _CHARACTERS - 1] + "…"


def thumbnail(data: bytes, side: int = _SIDE) -> bytes:
    """An upright PNG that fits a square of this size."""
    (picture := open_picture(data)).thumbnail((side, side))
    return _as_png(picture)


def thumbnails(row: Mapping[str, Any], read: Callable[[str], bytes]) -> list[bytes]:
    return [thumbnail(read(url)) for url in pictures_of(row)[:_PICTURES_A_ROW]]


def contact_sheet(rows: Sequence[Sequence[bytes]]) -> bytes | None:
    """The rows' thumbnails as one PNG, with a numbered column for each row. None if they have none."""
    if not any(rows):
        return None
    from PIL import Image, ImageDraw

    step = _SIDE + _GAP
    sheet = Image.new("RGB", (len(rows) * step + _GAP, max(map(len, rows)) * step + _GAP + _CAPTION), "#ddd")
    for column, pictures in enumerate(rows):
        left = _GAP + column * step
        ImageDraw.Draw(sheet).text((left, _GAP // 2), f"row {column + 1}", "black")
        for line, picture in enumerate(pictures):
            sheet.paste(open_picture(picture), (left, _GAP + _CAPTION + line * step))
    return _as_png(sheet)


def _as_png(picture: "Image") -> bytes:
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
