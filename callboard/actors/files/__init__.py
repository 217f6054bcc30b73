"""What a tool does with files, and how that is stored with its result."""
