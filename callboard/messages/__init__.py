"""The vocabulary: immutable values that the other parts exchange and store."""
