"""From a model and its adapter to a checkpoint that an engine serves, and the proof that it is good."""
