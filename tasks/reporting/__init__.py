"""The report, the model card and the exports' metadata."""
