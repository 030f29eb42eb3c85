"""Dense int8 as CPU users run it: ONNX Runtime, OpenVINO with NNCF, and torch.ao.

They need the `int8-peers` extra. Each takes and gives floats, so rounding the activations counts.
"""

import contextlib
import copy
import io
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from asp import _native
from benchmarks import peers

Inputs = tuple[Tensor, ...]
Run = Callable[..., Any]  # It returns a sequence of outputs, as tensors or arrays.


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


class Peers:
    """Quantizes a module with each library. The batch size stays open until `runs` is called."""

    def __init__(self, module: nn.Module, calibration: Sequence[Inputs], kind: str = "") -> None:
        """`kind` is "transformer" or "convolutions", and selects each library's advised recipe."""
        self._names = [f"input{at}" for at in range(len(calibration[0]))]
        feeds = [self._feed(inputs) for inputs in calibration]
        self._folder = tempfile.TemporaryDirectory()
        source, self._onnx = (Path(self._folder.name, f"{n}.onnx") for n in ("float", "int8"))
        with _quiet():
            torch.onnx.export(
                module,
                calibration[0],
                source,
                input_names=self._names,
                dynamic_axes={name: {0: "batch"} for name in self._names},
                dynamo=False,
            )
            self._openvino = _quantize_openvino(source, feeds, kind)
            _quantize_onnx(source, self._onnx, feeds, kind)
            self._torch = None
            if kind != "convolutions":  # torch.ao's dynamic quantization skips convolutions.
                self._torch = torch.ao.quantization.quantize_dynamic(copy.deepcopy(module))

    def runs(self, inputs: Inputs) -> dict[str, Run]:
        """Return a function for each peer that runs inputs of these shapes."""
        session, model = peers.open_session(self._onnx), self._openvino.clone()
        model.reshape({name: list(x.shape) for name, x in self._feed(inputs).items()})
        options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
        # OpenVINO runs the ops between int8 layers in bfloat16 by default, if the CPU supports it.
        precisions = {"openvino": {}, "openvino float32": {"INFERENCE_PRECISION_HINT": "f32"}}
        runs: dict[str, Run] = {"onnxruntime": lambda *x: session.run(None, self._feed(x))}
        for name, precision in precisions.items():
            compiled = _import_openvino().compile_model(model, "CPU", options | precision)
            request = compiled.create_infer_request()
            runs[name] = lambda *x, request=request: request.infer(
                self._feed(x), share_inputs=True, share_outputs=True
            )
        if self._torch is not None:
            runs["torch.ao"] = lambda *x: as_outputs(self._torch(*x))
        return runs

    def _feed(self, inputs: Inputs) -> dict[str, Any]:
        return {name: x.numpy() for name, x in zip(self._names, inputs, strict=True)}


def as_outputs(result: Any) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result


def _import_openvino() -> Any:
    sys.modules["openvino_telemetry"], os.environ["NNCF_CI"] = None, "1"  # Turn telemetry off.
    import openvino

    return openvino


def _quantize_openvino(source: Path, feeds: list[dict[str, Any]], kind: str) -> Any:
    model = _import_openvino().Core().read_model(source)
    import nncf

    return nncf.quantize(
        model,
        nncf.Dataset(feeds),
        subset_size=len(feeds),
        model_type=nncf.ModelType.TRANSFORMER if kind == "transformer" else None,
        fast_bias_correction=True,
        advanced_parameters=nncf.AdvancedQuantizationParameters(disable_bias_correction=not kind),
    )


def _quantize_onnx(source: Path, target: Path, feeds: list[dict[str, Any]], kind: str) -> None:
    from onnxruntime import quantization

    if kind == "transformer":
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(str(source), "bert", opt_level=0).save_model_to_file(str(source))
    # Without VNNI, ONNX Runtime's 16-bit sums overflow unless the weights have only 7 bits.
    options = {"per_channel": True, "reduce_range": _native.instruction_set in ("avx2", "avx512")}
    if kind != "convolutions":
        floats = {"DefaultTensorType": 1}  # This gives the outputs of its fused ops a dtype.
        quantization.quantize_dynamic(source, target, extra_options=floats, **options)
        return

    class Reader(quantization.CalibrationDataReader):
        remaining = iter(feeds)

        def get_next(self) -> dict[str, Any] | None:
            return next(self.remaining, None)

    quantization.quantize_static(
        source, target, Reader(), activation_type=quantization.QuantType.QUInt8, **options
    )
