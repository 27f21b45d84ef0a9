"""The file: what it can say, reading it, and following it."""
