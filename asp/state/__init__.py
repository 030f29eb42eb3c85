"""The masks that asp keeps on a model, and transactions that change a model or roll back."""
