"""Reads and writes compressed checkpoints, which are folders of safetensors files.

docs/formats.md describes the files. `reader` and `writer` work on single tensors, and `loading` and
`saving` on the state of any `nn.Module`. Code that is specific to a model library, such as
transformers, is in `asp.folders` and `asp.hf`.
"""
