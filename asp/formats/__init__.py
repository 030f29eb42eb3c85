"""The storage formats of packed weights. docs/formats.md gives their byte layouts."""
