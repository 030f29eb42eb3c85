"""Reads users' data files into samples and batches, only as far as they are needed."""
