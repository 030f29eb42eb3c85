"""The ways to store a sparse weight; docs/formats.md has their bytes. Private."""
