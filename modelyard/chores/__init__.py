"""What needs doing without anyone asking. Each finder only looks; a sensor launches what it finds."""
