"""Peak memory of `asp compress` and of packed loads, on a random 2:4 Llama of 2.2 GB. Linux only.

The argument `admm` measures pruning one wide layer instead. The argument `offload` measures
calibrating a Llama whose blocks are on disk, not counting mapped files, which the system can drop.

Each job runs in its own process. Its figure is the peak resident size minus the size after imports.
"""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import accelerate
import torch
import transformers

import asp
from asp import _native
from asp.cli.main import main as command
from asp.hf import SparseAutoModel

CONFIG = transformers.LlamaConfig(
    hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, vocab_size=8192
)


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1.024e-3


def skeleton() -> torch.nn.Module:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)


def write(folder: Path) -> None:
    model, made = skeleton(), {}
    for weight in model.parameters():
        if weight.shape not in made:
            made[weight.shape] = values = torch.randn(weight.shape).bfloat16()
            if weight.dim() == 2:
                values.masked_fill_(~asp.create_mask(values), 0)
    state = {name: made[each.shape].clone() for name, each in model.named_parameters()}
    model.save_pretrained(folder / "dense", state_dict=state)


def measure(job: str, folder: Path) -> None:
    model = skeleton()
    largest = max(each.nbytes for each in model.parameters()) / 1e6
    start = megabytes("VmRSS")
    if job == "asp compress":
        with contextlib.redirect_stdout(sys.stderr):
            assert command(["compress", str(folder / "dense"), str(folder / "small")]) == 0
        held = 512
    else:
        if job == "load_compressed":
            asp.load_compressed(model, folder / "small", packed=True)
        else:
            model = SparseAutoModel.from_pretrained(folder / "small", packed=True)
        held = sum(each.nbytes for each in (*model.parameters(), *model.buffers())) / 1e6
    peak = megabytes("VmHWM") - start
    print(f"{job}: {peak:.0f} MB = {held:.0f} MB + {(peak - held) / largest:.1f} largest tensors")


def measure_admm(inputs: int = 4096) -> None:
    """Prune a layer whose inputs come from another pruned layer, as in a real model."""
    warnings.filterwarnings("ignore", "calibration gave")  # Few tokens keep the data small.

    def prune(width: int) -> None:
        layers = torch.nn.Linear(64, width), torch.nn.GELU(), torch.nn.Linear(width, 64)
        batches = [torch.randn(32, 64) for _ in range(4)]
        asp.prune_model(torch.nn.Sequential(*layers), calibration=batches)

    prune(256)  # This first call loads the libraries.
    start = megabytes("VmRSS")
    prune(inputs)
    peak = megabytes("VmHWM") - start
    print(f"admm, {inputs} inputs: {peak:.0f} MB = {peak / (4e-6 * inputs**2):.1f} Hessians")


def measure_offload(blocks: int) -> None:
    config = transformers.LlamaConfig(
        hidden_size=512, intermediate_size=1024, num_hidden_layers=blocks, vocab_size=512
    )
    model, batches = transformers.LlamaForCausalLM(config), torch.randint(512, (4, 1, 64))
    size = sum(each.nbytes for each in model.parameters()) / 1e6
    warnings.filterwarnings("ignore", "calibration gave")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:
        accelerate.disk_offload(model, folder, "cpu")
        _native.return_freed_memory()
        peak = start = megabytes("RssAnon")
        job = thread.submit(asp.prune_model, model, method="wanda", calibration=list(batches))
        while not job.done():
            peak = max(peak, megabytes("RssAnon"))
            time.sleep(0.002)
        job.result()
    print(f"wanda, {size:.0f} MB on disk: {peak - start:.0f} MB")


def main() -> None:
    if sys.argv[1:] == ["offload"]:
        return measure_offload(96)
    if sys.argv[1:] == ["admm"]:
        return measure_admm()
    transformers.logging.disable_progress_bar()
    if len(sys.argv) == 3:
        return measure(sys.argv[1], Path(sys.argv[2]))
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        for job in ("asp compress", "load_compressed", "from_pretrained"):
            subprocess.run([sys.executable, __file__, job, folder], check=True)


if __name__ == "__main__":
    main()
