"""The `store` block of the settings."""

from modelyard.schema import Section


class StoreSettings(Section):
    url: str | None = None
    """`s3://bucket/prefix`. Left out, a folder in the home."""
