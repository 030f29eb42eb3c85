"""Models that hold only packed weights. Private."""
