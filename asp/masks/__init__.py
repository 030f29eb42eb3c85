"""Scores to masks, and checks on them: pure functions of tensors. Private."""
