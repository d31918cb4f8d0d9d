"""Sensors only look and launch. They are on by default."""
