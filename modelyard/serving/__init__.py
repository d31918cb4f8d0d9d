"""The endpoint: a thin server that builds the prompt, asks an engine and picks the best reply."""
