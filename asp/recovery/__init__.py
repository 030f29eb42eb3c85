"""Finds the layers that pruning hurts most, and recovers accuracy by distillation."""
