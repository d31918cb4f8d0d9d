"""How the command line and `Client` reach an installation: directly through its home, or through its gateway."""
