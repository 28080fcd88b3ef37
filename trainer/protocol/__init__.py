"""What the worker process and its parent say to each other. It needs no torch."""
