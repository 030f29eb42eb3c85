"""Decides which weights of a model can be pruned, and which ones the user has excluded.

candidates.py finds the weights of matmuls and convolutions, from registry.py and by tracing.
prunable.py then decides which of them stay dense, with the reasons in exclusions.py, skips.py and
negligible.py.
"""
