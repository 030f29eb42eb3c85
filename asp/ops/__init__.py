"""`torch.ops.asp`. Importing this gives the native ops their fake kernels. Private."""

from asp.ops import native as native
