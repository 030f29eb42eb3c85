"""Decides which weights of a model can be pruned, and which ones the user has excluded.

candidates.py finds the weights of matmuls and convolutions, by tracing the model and from the table
of known layer types in registry.py. prunable.py then decides which of those weights stay dense: the
ones that the user excluded (exclusions.py), that have an unsuitable shape or a sensitive purpose
(skips.py), or that would gain no speed (negligible.py).
"""
