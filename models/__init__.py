"""What can be known of a base model without loading it."""
