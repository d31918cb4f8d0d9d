"""Turns users' data files into rows that a trainer can use."""
