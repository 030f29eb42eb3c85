"""Compressed checkpoints as files, with no knowledge of models. Private."""
