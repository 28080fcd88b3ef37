"""Turning other trainers' settings into a recipe. Private. Nothing in the input is executed."""
