"""A model as others take it: its card, and its files in the form that other programs load."""
