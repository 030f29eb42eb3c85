"""torch.fx graphs of a model, and the products with weights in them. Private."""
