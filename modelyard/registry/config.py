"""The `registry` block of the settings."""

import re

from pydantic import field_validator

from modelyard.core.documents import read_document
from modelyard.core.home import Home
from modelyard.core.schema import Section, parse


class RegistrySettings(Section):
    url: str | None = None
    """`postgresql://user@host/database`, with the password in `PGPASSWORD`. Left out, SQLite in the home."""

    @field_validator("url")
    @classmethod
    def _is_postgresql_address(cls, url: str | None) -> str | None:
        # The value is not quoted, since a wrong one may hold a password.
        if url is not None and re.search(r"://[^/@]*:.*@|password=", url):
            raise ValueError("leave the password out, and put it in PGPASSWORD or in ~/.pgpass.")
        server = r"([^\s/@:]+@)?(\[[0-9a-fA-F:]+\]|[^\s/@:?]*)(:\d{1,5})?"
        if url is not None and not re.fullmatch(rf"postgres(ql)?://{server}/[^\s/?]+(\?\S+)?", url):
            raise ValueError("write it as postgresql://user@host:port/database.")
        return url


class _Block(Section):
    registry: RegistrySettings


def load_registry_settings(home: Home) -> RegistrySettings:
    """Read only the `registry` block. That is quick, and a mistake in another block cannot prevent `down`."""
    document = read_document(home.settings_file)
    return parse(
        _Block, {"registry": document.data.get("registry", {})}, document.origin, document.lines
    ).registry
