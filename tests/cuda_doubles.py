"""Strict CPU doubles of torch's cuSPARSELt ops. They test asp's side of the rules, not a GPU.

A test sets `gpu.refuses(m, k, n)` to have them refuse shapes, as the library may.
"""

import types
import warnings

import torch

import asp
from asp.backends import devices
from asp.backends.cusparselt import CuSparseLt


def _require_operand(tensor):
    assert tensor.dtype in (torch.float16, torch.bfloat16)
    assert tensor.data_ptr() % 16 == 0


def _compress(matrix):
    _require_operand(matrix)
    assert matrix.is_contiguous() and matrix.dim() == 2
    assert matrix.shape[0] % 16 == matrix.shape[1] % 16 == 0
    assert asp.check_sparsity(matrix)
    return ~matrix.view(torch.int16).flip(1).clone()  # private: only `_multiply` can read it


def _multiply(
    compressed, b, bias=None, alpha=None, out_dtype=None, transpose_result=False, alg_id=0, *rest
):
    _require_operand(b)
    assert compressed.dtype == torch.int16, "the compressed matrix was cast"
    a = (~compressed).flip(1).view(b.dtype)
    assert a.shape[1] == b.shape[0] and b.shape[1] % 8 == 0 and b.shape[1] > 0
    assert b.stride() in ((b.shape[1], 1), (1, b.shape[0]))
    assert alg_id == 0 and alpha is None and out_dtype is None
    result = a.float() @ b.float()
    if bias is not None:
        _require_operand(bias)
        assert bias.is_contiguous() and bias.shape == (len(a),) and bias.dtype == b.dtype
        result += bias[:, None]
    return (result.T if transpose_result else result).to(b.dtype).contiguous()


def counting(monkeypatch, device):
    gpu = types.SimpleNamespace(device=device, compress=0, multiply=0, is_capturing=False)

    def counted(name, function):
        def call(*args, **kwargs):
            setattr(gpu, name, getattr(gpu, name) + 1)
            return function(*args, **kwargs)

        return call

    monkeypatch.setattr(torch, "_cslt_compress", counted("compress", torch._cslt_compress))
    monkeypatch.setattr(torch, "_cslt_sparse_mm", counted("multiply", torch._cslt_sparse_mm))
    return gpu


def installed(monkeypatch):
    gpu = counting(monkeypatch, "cpu")

    def wait():
        assert not gpu.is_capturing

    def multiply(compressed, b, *args, **kwargs):
        if gpu.refuses(*compressed.shape, b.shape[1]):
            raise RuntimeError("CUDA error: operation not supported when calling cusparseLtMatmul")
        return _multiply(compressed, b, *args, **kwargs)

    gpu.refuses = lambda m, k, n: False
    monkeypatch.setitem(devices._BY_DEVICE_TYPE, "cpu", CuSparseLt)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: gpu.is_capturing)
    monkeypatch.setattr(CuSparseLt, "wait", lambda self: wait())
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a double")
    monkeypatch.setattr(torch.backends.cusparselt, "version", lambda: 0)
    monkeypatch.setattr(torch.backends.cusparselt, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("_cslt_compress", _compress, "CPU")
        library.impl("_cslt_sparse_mm", multiply, "CPU")
    yield gpu
    library._destroy()
