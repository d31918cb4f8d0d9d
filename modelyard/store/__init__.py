"""Stores immutable artifacts, each under a key that is a hash of its inputs."""
