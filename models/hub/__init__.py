"""Downloading from the Hugging Face hub."""
