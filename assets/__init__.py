"""The assets: the steps of each one's work, and what the UI shows of it."""
