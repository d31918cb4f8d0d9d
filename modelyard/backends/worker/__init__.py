"""Heavy work, run in a process of its own that reports over Dagster Pipes."""
