"""The ops of `torch.ops.asp`.

Importing this package registers the fake kernels of the C++ ops, which tell tracing their output
shapes.
"""

from asp.ops import native as native
