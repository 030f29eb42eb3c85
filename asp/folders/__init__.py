"""The conventions of model folders, and safe ways to rewrite such folders.

This package knows how transformers, timm, diffusers and sentence-transformers lay out their files,
but does not need those libraries to be installed. `asp inspect`, `asp compress` and `asp
decompress` therefore run without them.
"""
