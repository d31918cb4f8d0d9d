"""Dagster resources around the store, the registry, compute and the deployer."""
