"""The shape world, the miniature models that draw it, and the demo. Private."""
