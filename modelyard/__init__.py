"""The work itself, free of Dagster: from a dataset to a live endpoint, and on to retirement."""
