"""asp's public names. `asp/__init__.py` imports them from here, at the latest on first use.

The other modules in this package hold the public functions that treat Hugging Face models
specially. Each calls `asp.hf` for such a model, and generic code for any other.
"""

from asp._api.checkpoints import load_compressed, save_compressed
from asp._api.export import export
from asp._api.quantize import quantize
from asp._summary import Summary, summary
from asp.compiler.api import compile
from asp.evaluation.comparison import Comparison, compare
from asp.inference.pack import pack, unpack
from asp.layers.exclusions import reset_excluded_layers, set_excluded_layers
from asp.layers.registry import add_supported_layer, remove_supported_layer
from asp.masks.checks import calculate_density, check_sparsity
from asp.masks.create import create_mask
from asp.masks.pattern import MASK_1D, MASK_2D_BEST, MASK_2D_GREEDY, MaskAlgo
from asp.optim.decorate import decorate
from asp.optim.policies.gmp import GMP
from asp.optim.policies.regrowth import SET, RigL
from asp.optim.policies.srste import SRSTE
from asp.pruning.model_masks import apply_masks, get_masks, remove_masks
from asp.pruning.permute import permute_channels
from asp.pruning.prune import prepare, prune_model
from asp.recovery.distill import distill
from asp.recovery.sensitivity import sensitivity
from asp.runtime.loading import load_exported

__all__ = [
    "GMP",
    "MASK_1D",
    "MASK_2D_BEST",
    "MASK_2D_GREEDY",
    "SET",
    "SRSTE",
    "Comparison",
    "MaskAlgo",
    "RigL",
    "Summary",
    "add_supported_layer",
    "apply_masks",
    "calculate_density",
    "check_sparsity",
    "compare",
    "compile",
    "create_mask",
    "decorate",
    "distill",
    "export",
    "get_masks",
    "load_compressed",
    "load_exported",
    "pack",
    "permute_channels",
    "prepare",
    "prune_model",
    "quantize",
    "remove_masks",
    "remove_supported_layer",
    "reset_excluded_layers",
    "save_compressed",
    "sensitivity",
    "set_excluded_layers",
    "summary",
    "unpack",
]
