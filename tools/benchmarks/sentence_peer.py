"""Runs one int8 backend of sentence-transformers, as a program in an environment of its own.

Those backends need optimum, which needs an older transformers than asp does.

    python sentence_peer.py MODEL onnx|openvino FOLDER THREADS

It quantizes the model into FOLDER, with the texts in FOLDER/calibration.json, unless it finds the
result there. Each line of standard input is then a JSON object: "texts" to embed, and optionally a
"file" to save the embeddings in. The program prints "done" after each.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
os.environ["NNCF_CI"] = "1"  # Both lines turn telemetry off.


def _onnx(name: str, folder: Path, threads: int) -> Any:
    import onnxruntime
    import sentence_transformers as st
    import torch

    preset = "avx512_vnni" if torch.cpu.get_capabilities().get("avx512_vnni") else "avx2"
    if not (folder / (file := f"onnx/model_{preset}.onnx")).exists():
        (model := st.SentenceTransformer(name, backend="onnx")).save(str(folder))
        st.export_dynamic_quantized_onnx_model(model, preset, str(folder), file_suffix=preset)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    settings = {"file_name": file, "session_options": options}
    return st.SentenceTransformer(str(folder), backend="onnx", model_kwargs=settings)


def _openvino(name: str, folder: Path, threads: int) -> Any:
    import nncf
    import openvino
    import sentence_transformers as st

    if not (folder / (file := "openvino/openvino_model_int8.xml")).exists():
        # The library's own function does the same, but downloads its calibration data.
        (model := st.SentenceTransformer(name, backend="openvino")).save(str(folder))
        texts = json.loads((folder.parent / "calibration.json").read_text())
        inputs = [dict(model.tokenizer(text, return_tensors="np")) for text in texts]
        kind, graph = nncf.ModelType.TRANSFORMER, model.transformers_model.model
        openvino.save_model(
            nncf.quantize(graph, nncf.Dataset(inputs), model_type=kind), folder / file
        )
    settings = {"file_name": file, "ov_config": {"INFERENCE_NUM_THREADS": threads}}
    return st.SentenceTransformer(str(folder), backend="openvino", model_kwargs=settings)


def main(name: str, backend: str, folder: str, threads: str) -> None:
    import numpy as np

    model = {"onnx": _onnx, "openvino": _openvino}[backend](
        name, Path(folder, backend), int(threads)
    )
    for line in sys.stdin:
        request = json.loads(line)
        embeddings = model.encode(request["texts"], show_progress_bar=False)
        if "file" in request:
            np.save(request["file"], embeddings)
        print("done", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
