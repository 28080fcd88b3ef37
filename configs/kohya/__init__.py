"""Turning the settings of kohya's sd-scripts into a recipe. Private. Nothing in the input is executed."""
