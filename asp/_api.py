"""The public names, which `asp` hands out."""

from asp._compressed import load_compressed, save_compressed
from asp.compiler.api import compile
from asp.layers.exclusions import reset_excluded_layers, set_excluded_layers
from asp.layers.registry import add_supported_layer, remove_supported_layer
from asp.masks.checks import calculate_density, check_sparsity
from asp.masks.create import create_mask
from asp.masks.pattern import MASK_1D, MASK_2D_BEST, MASK_2D_GREEDY, MaskAlgo
from asp.optim.decorate import decorate
from asp.policies.gmp import GMP
from asp.policies.regrowth import SET, RigL
from asp.policies.srste import SRSTE
from asp.pruning.distill import distill
from asp.pruning.model_masks import apply_masks, get_masks, remove_masks
from asp.pruning.pack import pack, unpack
from asp.pruning.permute import permute_channels
from asp.pruning.prune import prepare, prune_model
from asp.pruning.sensitivity import sensitivity
from asp.pruning.summary import Summary, summary

__all__ = [
    "GMP",
    "MASK_1D",
    "MASK_2D_BEST",
    "MASK_2D_GREEDY",
    "SET",
    "SRSTE",
    "MaskAlgo",
    "RigL",
    "Summary",
    "add_supported_layer",
    "apply_masks",
    "calculate_density",
    "check_sparsity",
    "compile",
    "create_mask",
    "decorate",
    "distill",
    "get_masks",
    "load_compressed",
    "pack",
    "permute_channels",
    "prepare",
    "prune_model",
    "remove_masks",
    "remove_supported_layer",
    "reset_excluded_layers",
    "save_compressed",
    "sensitivity",
    "set_excluded_layers",
    "summary",
    "unpack",
]
