"""Measures how far a model's outputs are from those of a reference model."""
