"""Finds the backend for a tensor's device: the object that offers that device's sparse kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from asp.backends.backend import Backend
from asp.backends.cpu import CPU
from asp.backends.cusparselt import CuSparseLt

_BY_DEVICE_TYPE = {"cpu": lambda device: CPU, "cuda": CuSparseLt}


def unsupported_reason(tensor: Tensor, dtype: torch.dtype) -> str | None:
    """Return why the tensor's device has no sparse kernel for `dtype`, or None if it has one."""
    if tensor.device.type not in _BY_DEVICE_TYPE:
        return f"no sparse kernel for the device {tensor.device.type}"
    return backend_for(tensor).unsupported_reason(dtype)


def backend_for(tensor: Tensor) -> Backend:
    """Return the backend of the tensor's device, which must be a CPU or a CUDA GPU."""
    device = tensor.device
    return _BY_DEVICE_TYPE[device.type](device)  # type: ignore[operator]
