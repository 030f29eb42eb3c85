"""Measuring what pruning cost, and winning it back. Private."""
