"""Compiles a model ahead of time into one `.pt2` file. `asp.runtime` runs that file."""
