"""One file for each pruning method."""
