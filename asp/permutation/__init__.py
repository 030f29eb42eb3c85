"""Reorders a model's channels so that N:M pruning keeps more of the large weights.

dependencies.py finds which tensor dimensions must share one order, using rules.py and axes.py.
search.py finds a good order, and reordering.py applies it to the model's tensors.
"""
