"""Runs a traced model as `asp.load_exported` would, without the time that compiling it takes."""

import ctypes
import functools
import subprocess
import sys
from pathlib import Path

import torch

from asp import _native
from asp.exporting.input_checks import input_checks
from asp.runtime.archive import LoadedExport, run_model
from asp.runtime.loading import ExportedModel

# An AtenTensorHandle points to an at::Tensor, which is one pointer to the tensor's implementation.
_PROGRAM = """
#include <c10/util/generic_math.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <stdexcept>
#include <string>
CHECKS
extern "C" int is_refused(void** tensors, int count) try {
  AtenTensorHandle handles[16];
  for (int index = 0; index < count; index++) handles[index] = AtenTensorHandle(tensors + index);
  asp_check_inputs(+handles);
  return 0;
} catch (const std::runtime_error&) {
  return 1;
}
"""


def uncompiled_export(captured, folder):
    """Return an `ExportedModel` whose graph runs in Python, behind its real C++ input checks."""
    torch_folder, library = Path(torch.__file__).parent, folder / "input_checks.so"
    command = ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{torch_folder / 'include'}"]
    command += ["-xc++", "-", "-o", library, f"-L{torch_folder / 'lib'}", "-ltorch_cpu"]
    if sys.platform == "darwin":
        command += ["-undefined", "dynamic_lookup"]
    source = _PROGRAM.replace("CHECKS", input_checks(captured))
    subprocess.run(command, input=source.encode(), check=True)
    _native.share_symbols()
    is_refused = ctypes.CDLL(str(library)).is_refused

    def run(inputs):
        pointers = (ctypes.c_void_p * len(inputs))(*(tensor._cdata for tensor in inputs))
        if is_refused(pointers, len(inputs)):
            raise RuntimeError("the input checks failed.")
        return captured.module(*inputs)

    manifest = {"model": "Tiny", **captured.manifest}
    return ExportedModel(LoadedExport(manifest, {}, functools.partial(run_model, run)))
