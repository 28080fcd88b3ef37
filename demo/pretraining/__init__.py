"""What `pretrain.py` runs."""
