"""An installation: its settings, its registry and store, and the specs, stages and endpoints of its models."""
