"""Checks and scores of a model, all made through its endpoint as a client would."""
