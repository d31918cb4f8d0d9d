"""An arena's votes as a dataset of chosen and rejected replies."""

import json
import re
from pathlib import Path

from modelyard.registry import pictures
from modelyard.registry.database import Database
from modelyard.registry.records import Source
from modelyard.registry.votes import preferences

_NUL = re.compile(r"(\\\\)|\\u0000")  # in JSON text; the group passes over an escaped backslash


def export_preferences(
    database: Database, arena: str, source: Source, path: Path, up_to: int | None = None
) -> int:
    """Write the pairs as JSON Lines, with their pictures beside the file, and return how many.

    `up_to` is a vote number from `last_vote`. The same number always gives the same file.
    """
    count = 0
    # A client can send half a surrogate pair, which must not spoil the dataset.
    with path.open("w", encoding="utf-8", errors="replace") as file:
        for winner, messages, a, b in preferences(database, arena, source, up_to):
            if not pictures.copy_to(database, messages, path.parent):  # a hosted model fetched it from a URL
                continue
            chosen, rejected = (a, b) if winner == "a" else (b, a)
            row = {
                "prompt": messages,
                "chosen": [{"role": "assistant", "content": chosen}],
                "rejected": [{"role": "assistant", "content": rejected}],
            }
            file.write(as_line(row))
            count += 1
    return count


def as_line(row: object) -> str:
    """A row as a line of JSON. A client can send a NUL, which must not spoil the dataset."""
    return _NUL.sub(r"\1", json.dumps(row, ensure_ascii=False)) + "\n"
