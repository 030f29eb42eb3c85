"""Captures torch.fx graphs of a model, and finds the matmuls with weights in them."""
