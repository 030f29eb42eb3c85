"""`pack` and `quantize`, and the inference-only layers that hold a weight in compact form."""
