"""Generating samples."""
