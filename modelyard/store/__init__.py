"""Immutable artifacts, each under a key that hashes what it was made from."""
