"""A model to and from a checkpoint. Private."""
