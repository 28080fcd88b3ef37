"""Content-addressed storage on fsspec. Private: only the format on disk is promised to last."""
