"""Support for transformers, timm, diffusers, sentence-transformers and PEFT.

Importing this package lets transformers and PEFT open the checkpoints and adapters that asp saved.
"""

# ruff: noqa: E402

from asp._optional import require as _require

# The modules below would fail with obscure errors if transformers were missing or too old.
_version = _require("transformers", "asp.hf", extra="hf").__version__
if tuple(map(int, _version.split(".")[:2])) < (5, 17):
    raise ImportError(
        f"asp needs transformers 5.17 or later for its models, but {_version} is installed: "
        "pip install --upgrade transformers"
    )

from asp._compat import peft_hooks as _peft_hooks
from asp.hf import lora as _lora
from asp.hf import quantizer as _quantizer
from asp.hf.auto import SparseAutoModel, SparseAutoModelForCausalLM, SparseAutoTokenizer
from asp.hf.callback import SparsityCallback
from asp.hf.libraries import load_model
from asp.hf.lora import mask_lora
from asp.hf.self_calibration import generate_calibration

# Teach transformers' own `from_pretrained` to open the checkpoints that `asp.save_compressed`
# writes, which leave out the pruned zeros.
_quantizer.register()
# `mask_lora` confines a LoRA adapter to the non-zeros of its base weight. Make PEFT mask such an
# adapter again on loading. PEFT is patched now if it is imported, and otherwise just before it
# first adapts a model.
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
