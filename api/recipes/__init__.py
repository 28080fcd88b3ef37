"""Writing recipes: a first one, a ready one, or one from another trainer's settings."""
