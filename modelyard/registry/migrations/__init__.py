"""Alembic migrations of the registry. Revisions are numbered 0001, 0002, ... and never edited."""
