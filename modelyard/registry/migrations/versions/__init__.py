"""One module per revision, named r0001_what.py."""
