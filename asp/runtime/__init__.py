"""Loads and runs an exported `.pt2` file, including text generation."""
