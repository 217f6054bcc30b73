"""Playing stored conversations to an edited team."""
