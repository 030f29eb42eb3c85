"""Reads and writes compressed checkpoints, which are folders of safetensors files.

docs/formats.md describes the files. `reader` and `writer` work on single tensors, and `loading`
and `saving` on the state of any `nn.Module`. What is particular to a model library is in
`asp.folders` and `asp.hf`.
"""
