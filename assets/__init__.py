"""The Dagster assets: the work that each one does, and the metadata that the UI shows for it."""
