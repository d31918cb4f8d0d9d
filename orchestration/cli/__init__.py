"""The `modelyard` command. Commands import what they need when they run, so that all start quickly."""
