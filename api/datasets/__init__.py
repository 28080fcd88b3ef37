"""Looking at a dataset as the model will see it."""
