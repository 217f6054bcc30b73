"""What a caller reads: events, lists of conversations, and model calls."""
