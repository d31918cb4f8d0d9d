"""Converts a model and its adapter to a checkpoint that an engine serves, and checks the result at the gate."""
