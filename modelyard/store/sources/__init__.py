"""Remote models and datasets, which are first pinned to their current revision and then fetched."""
