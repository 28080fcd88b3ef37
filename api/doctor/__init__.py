"""Checking a machine, and timing a recipe on it."""
