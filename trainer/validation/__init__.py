"""The validation loss, early stopping, and the measurements behind scores."""
