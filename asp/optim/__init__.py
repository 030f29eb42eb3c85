"""Keeping masks through training. Private."""
