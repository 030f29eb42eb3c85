"""Reordering channels so that n:m keeps more. Private."""
