"""Training the miniatures. It is no part of the installed package."""
