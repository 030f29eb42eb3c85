"""The conventions of model folders, and safe ways to rewrite such folders.

This package knows how transformers, timm, diffusers and sentence-transformers lay out their files,
but works without them, so that `asp inspect`, `compress` and `decompress` do too.
"""
