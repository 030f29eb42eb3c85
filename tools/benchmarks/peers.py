"""The dense ways to run a module. Each gets the same weights as asp, zeros included."""

import copy
import gc
import sys
import tempfile
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import asp
from benchmarks.timing import Contenders

Run = Callable[..., object]


def with_own_code(function: Run) -> Run:
    """A copy with its own code object, so that contenders do not share Dynamo's cache."""
    code = function.__code__.replace()
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)


def own_entry(module: nn.Module) -> Run:
    return with_own_code(lambda *inputs: module(*inputs))


def inductor(module: nn.Module, inputs: tuple[Tensor, ...], freezing: bool) -> Run:
    compiled = torch.compile(own_entry(module), dynamic=False)
    with torch._inductor.config.patch(freezing=freezing):
        compiled(*inputs)
    return compiled


def open_session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry(
        "session.force_spinning_stop", "1"
    )  # Its threads stop between runs.
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def onnx_session(module: nn.Module, inputs: tuple[Tensor, ...], **export_options: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = Path(folder, "model.onnx")
        # The exporter leaves NumPy views of the weights alive, so asp would repack on every call.
        torch.onnx.export(copy.deepcopy(module), inputs, path, verbose=False, **export_options)
        return open_session(path)


def onnx_runtime(module: nn.Module, inputs: tuple[Tensor, ...]) -> Run:
    session = onnx_session(module, inputs)
    feed = {node.name: x.numpy() for node, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda *_: torch.from_numpy(session.run(None, feed)[0])


def _forget_earlier_cases() -> None:
    """Inductor leaves frozen weights in its generated modules, which adds up to many gigabytes."""
    torch.compiler.reset()
    for name, module in list(sys.modules.items()):
        if name.startswith("torch._inductor.runtime.compile_tasks."):
            for key in [key for key in vars(module) if key.startswith("_frozen_param")]:
                setattr(module, key, None)
    gc.collect()


def torch_contenders(module: nn.Module, inputs: tuple[Tensor, ...]) -> dict[str, Run]:
    """Return asp's and torch's contenders. Each has a copy, so none warms the cache for another."""
    _forget_earlier_cases()
    return {
        "asp": asp.compile(own_entry(module), dynamic=False),
        "eager": copy.deepcopy(module),
        "inductor": inductor(copy.deepcopy(module), inputs, freezing=False),
        "inductor frozen": inductor(copy.deepcopy(module), inputs, freezing=True),
    }


def checked(
    runs: dict[str, Run], inputs: tuple[Tensor, ...], tolerance: float = 1e-4
) -> Contenders:
    expected = runs["eager"](*inputs)
    for name, run in runs.items():
        torch.testing.assert_close(
            run(*inputs),
            expected,
            atol=tolerance,
            rtol=tolerance,
            msg=lambda text, name=name: f"{name}: {text}",
        )
    return {name: lambda run=run: run(*inputs) for name, run in runs.items()}


def kernels_used(module: nn.Module) -> str:
    layers = [
        layer for layer in asp.summary(module).to_dict()["layers"] if layer["pattern"] != "dense"
    ]
    sparse = sum((layer["kernel"] or "").startswith("sparse") for layer in layers)
    return f"{sparse} of {len(layers)} ran sparse"


def reasons(module: nn.Module) -> str:
    layers = asp.summary(module).to_dict()["layers"]
    return "; ".join(f"{layer['kernel']}: {layer['kernel_reason']}" for layer in layers)
