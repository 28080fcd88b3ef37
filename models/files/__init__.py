"""Weight files, read without torch."""
