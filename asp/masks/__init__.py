"""Pure functions that turn scores into masks, and that check a tensor's sparsity pattern.

A score says how important an entry of a weight is, such as its magnitude. A mask is a boolean
tensor in the weight's shape that is True where an entry is kept. `input_dim` is the dimension of a
weight that its matmul sums over, and n:m groups run along that dimension.
"""
