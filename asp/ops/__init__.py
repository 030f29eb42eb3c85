"""The ops of `torch.ops.asp`. Importing this package registers the fake kernels of the C++ ops."""

from asp.ops import native as native
