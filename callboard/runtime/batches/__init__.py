"""Running many conversations at once."""
