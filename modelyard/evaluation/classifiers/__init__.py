"""Classifiers that give a text a number from 0 (fine for a family audience) to 1 (unsafe)."""
