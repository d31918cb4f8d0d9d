"""Models and datasets that live elsewhere: pinned to what they are now, then fetched."""
