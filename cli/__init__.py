"""The command line. Its commands and flags are public; this package is private."""
