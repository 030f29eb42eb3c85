"""`pack` and `quantize`, and the inference-only layers that hold a packed weight."""
