"""Datasets, captions, buckets, batch order and model descriptions. Private, and free of torch."""
