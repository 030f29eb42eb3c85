"""Tensors and models that are spread over ranks. Private."""
