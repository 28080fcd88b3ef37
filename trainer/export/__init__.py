"""Writing and verifying the exported files."""
