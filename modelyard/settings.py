"""`modelyard.yaml`: what belongs to the installation, where a spec holds what belongs to one model."""

from typing import Literal

from pydantic import Field

from modelyard.documents import read_document
from modelyard.home import Home
from modelyard.schema import Section, parse
from modelyard.trust import Trust


class Settings(Section):
    format_version: Literal[1] = 1
    """The version of this file's format."""
    trust: Trust = Field(default_factory=Trust)
    """What a model's files are allowed to do."""


def load_settings(home: Home) -> Settings:
    if not home.settings_file.exists():
        return Settings()
    document = read_document(home.settings_file)
    return parse(Settings, document.data, document.origin, document.lines)
