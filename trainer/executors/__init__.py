"""Executors run forward and backward over a batch, and add the gradients to one flat buffer."""
