"""Runs a traced model as `asp.load_exported` would, without the time that compiling it takes."""

import ctypes
import functools
import importlib
import json
import subprocess
import sys
from pathlib import Path

import torch

from asp import _native
from asp.exporting.example import inference_clone
from asp.exporting.input_checks import input_checks
from asp.runtime import archive
from asp.runtime.archive import LoadedExport, run_model
from asp.runtime.loading import ExportedModel

# An AtenTensorHandle points to an at::Tensor, which is one pointer to the tensor's implementation.
_PROGRAM = """
#include <c10/util/generic_math.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <stdexcept>
#include <string>
#include <vector>
CHECKS
extern "C" int is_refused(void** tensors, int count) try {
  std::vector<AtenTensorHandle> handles(count);
  for (int index = 0; index < count; index++) handles[index] = AtenTensorHandle(tensors + index);
  asp_check_inputs(handles);
  return 0;
} catch (const std::runtime_error&) {
  return 1;
}
"""


def uncompiled_export(captured, folder):
    """Return an `ExportedModel` whose graph runs in Python, behind its real C++ input checks."""
    manifest = {"model": "Tiny", **captured.manifest}
    return ExportedModel(LoadedExport(manifest, {}, _behind_input_checks(captured, folder)))


def skip_compiling(monkeypatch, checks_inputs=False):
    """Make exporting keep the traced graph in memory, and loading run that graph in Python.

    Returns a list that receives the inputs of every call of such a graph.
    """
    exports, calls = {}, []

    @torch.no_grad()
    def export_to_file(model, path, capture, side_files):
        captured = capture(inference_clone(model))
        checked = checks_inputs and _behind_input_checks(captured, path.parent)

        @torch.no_grad()
        def run(inputs):
            calls.append(inputs)
            return checked(inputs) if checked else captured.module(*inputs)

        manifest = json.dumps({"model": type(model).__name__, **captured.manifest})
        exports[path.resolve()] = LoadedExport(json.loads(manifest), side_files, run)
        path.write_text("It is not compiled.")

    monkeypatch.setattr(
        importlib.import_module("asp._api.export"), "export_to_file", export_to_file
    )
    monkeypatch.setattr(archive, "read", lambda path: exports[path.resolve()])
    return calls


def _behind_input_checks(captured, folder):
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

    return functools.partial(run_model, run)
