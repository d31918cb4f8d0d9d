"""Versioned JSON files. Every file that modelyard stores for later says which format it is in."""

import json
import os
import uuid
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from modelyard.core.errors import DamagedError, ModelyardError
from modelyard.core.schema import Section

StoredT = TypeVar("StoredT", bound="Stored")


class Stored(Section):
    """A stored document. To change its format, raise `format_version` and upgrade old documents in a validator."""

    format_version: int = 1

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=2) + "\n")

    @classmethod
    def read(cls: type[StoredT], path: Path) -> StoredT:
        return cls.from_bytes(path.read_bytes(), str(path))

    @classmethod
    def from_bytes(cls: type[StoredT], content: bytes, origin: str) -> StoredT:
        try:
            data = json.loads(content)
            if data["format_version"] > cls.model_fields["format_version"].default:
                raise ModelyardError(f"{origin} was written by a newer modelyard. Upgrade to read it.")
            return cls.model_validate(data)
        except (ValidationError, ValueError, KeyError, TypeError) as error:
            raise DamagedError(f"{origin} is damaged ({type(error).__name__}).") from error


def write_atomically(path: Path, text: str) -> None:
    """Write a file so that readers see all of it or none."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
