"""Tells which encoding a text file is in."""

from typing import IO

import chardet

from modelyard.core.errors import InputError

GUESS = "guess"
"""Stands for an encoding, to accept whichever one chardet finds likeliest."""
_BLOCK_BYTES = 2**16
_WITH_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")


def detect_encoding(file: IO[bytes], name: str, stated: str | None, notes: list[str]) -> str:
    # Plain ASCII says nothing of the encoding, so the sample starts where that ends.
    blocks = iter(lambda: file.read(_BLOCK_BYTES), b"")
    sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    encoding = chardet.detect(
        sample + next(blocks, b""),
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
        compat_names=False,
    )["encoding"]
    if stated and stated != GUESS and encoding not in _WITH_BYTE_ORDER_MARK:
        return stated
    if encoding is None:
        raise InputError(f"{name} is not a text file. Save it as JSON, JSON Lines, CSV, xlsx or Parquet.")
    if encoding.startswith("utf"):
        return encoding
    if sample.isascii():
        return "utf-8"
    if not stated:
        # UTF-8 with one damaged byte gets a guess as confident as a real Windows-1252 file does.
        raise InputError(
            f"{name} is not valid UTF-8: it has a damaged byte, or is in another encoding, perhaps {encoding}. "
            'Save it as UTF-8 (in Excel, "CSV UTF-8"). For a dataset you can also name its encoding, as in '
            f"`encoding: {encoding}` or --encoding {encoding}; with `utf-8`, only the damaged rows are bad."
        )
    notes.append(f"{name} is not UTF-8 and was read as {encoding}. If the text looks wrong, set `encoding`.")
    return encoding
