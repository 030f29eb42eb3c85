"""Pruning and recovery that look at data. Private."""
