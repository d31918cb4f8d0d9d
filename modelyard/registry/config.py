"""The `registry` block of the settings."""

from modelyard.schema import Section


class RegistrySettings(Section):
    url: str | None = None
    """`postgresql://user@host/database`. Left out, SQLite in the home."""
