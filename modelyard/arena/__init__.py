"""Votes, ratings and every decision that rests on them: traffic, pairing, retirement and challengers."""
