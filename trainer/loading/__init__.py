"""The data loader: from cached entries to micro-batches."""
