"""Models that are compiled ahead of time into one file, and the generation loop over them."""
