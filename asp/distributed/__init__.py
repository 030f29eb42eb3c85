"""Helpers for tensors and models that torch.distributed has sharded across ranks."""
