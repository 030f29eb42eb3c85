"""The `torch.compile` backend and its graph passes. Private. Start reading at lowering.py."""
