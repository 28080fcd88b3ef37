"""Samples, scores and gates."""
