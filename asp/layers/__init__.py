"""Decides which weights of a model can be pruned, and which ones the user has excluded."""
