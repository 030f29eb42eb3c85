"""Pruning a model, and reporting on it. Private."""
