"""One thin file per asset: which stage makes it, what it is checked for, and what the UI shows of it."""
