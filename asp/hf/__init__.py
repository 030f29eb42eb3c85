"""Support for transformers, timm, diffusers, sentence-transformers and PEFT.

Importing this package lets transformers and PEFT open the checkpoints and adapters that asp saved.
"""

from importlib.metadata import version as _version
from importlib.util import find_spec as _find_spec

if _find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "asp.hf needs transformers: pip install 'asp-sparsity[hf]'", name="transformers"
    )
if tuple(map(int, _version("transformers").split(".")[:2])) < (5, 17):
    raise ImportError(
        f"asp needs transformers 5.17 or later for its models, but {_version('transformers')} is "
        "installed: pip install --upgrade transformers"
    )

from asp._compat import peft_hooks as _peft_hooks
from asp.hf import lora as _lora
from asp.hf import quantizer as _quantizer
from asp.hf.auto import SparseAutoModel, SparseAutoModelForCausalLM, SparseAutoTokenizer
from asp.hf.callback import SparsityCallback
from asp.hf.libraries import load_model
from asp.hf.lora import mask_lora
from asp.hf.self_calibration import generate_calibration

_quantizer.register()
_peft_hooks.when_peft_is_used(_lora.recognize_masked_adapters)

__all__ = [
    "SparseAutoModel",
    "SparseAutoModelForCausalLM",
    "SparseAutoTokenizer",
    "SparsityCallback",
    "generate_calibration",
    "load_model",
    "mask_lora",
]
