"""Everything that needs torch. Private. `job`, `timeline` and `pictures` load without it."""
