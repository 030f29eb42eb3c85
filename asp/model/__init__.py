"""Which weights can be pruned, and the state that asp keeps on a model. Private."""
