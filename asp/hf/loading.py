"""Loads a compressed checkpoint into a transformers model, one tensor at a time.

A compressed checkpoint, from `asp.save_compressed`, stores sparse weights without their zeros.
transformers renames, fuses and splits weights as it loads them, and asp leaves that work to
transformers' loader. The loader is given lazy tensors, which decompress when they are read. A
weight that will end up packed or quantized is *deferred*: transformers gets a placeholder for it,
and asp reads it afterwards, so that the model is never wholly dense in memory.

*Packing* (`asp.pack`) replaces a sparse weight by the compact form that asp's kernels read. A
`Stored` is one tensor of the checkpoint, which `read()` returns dense. Its `packing` is set only if
it is quantized. Its `mask` is a *mask note*, the pattern (such as 2:4) recorded in the file's
header, or None.

A *key* names a tensor in the checkpoint, and a *name* is its name in the model. Tied tensors are
stored once, and `checkpoint.with_aliases()` lists them under all their keys. A `Weight` is a
parameter of the model, and its `slots` are the module attributes that hold it.
"""

from __future__ import annotations

import collections
import copy
import math
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from asp._compat.modules import unsaved_keys
from asp._compat.transformers import renamed_keys
from asp.checkpoint.files import Part, read_optional_json
from asp.checkpoint.loading import parameters_and_buffers, replace_tensor, require_shapes
from asp.checkpoint.metadata import CONFIG, MaskNote
from asp.checkpoint.reader import Checkpoint
from asp.checkpoint.restoring import Restorer
from asp.checkpoint.stored import Stored
from asp.layers import exclusions
from asp.state.weights import unwrapped_state_dict, weights_of


class _LazyTensor:
    """Has the interface that transformers expects of a slice of a safetensors file."""

    def __init__(self, stored: Stored) -> None:
        self._stored, self.dtype, self.shape = stored, stored.dtype, torch.Size(stored.shape)

    def __getitem__(self, index: Any) -> Any:
        return self._stored.read()[index]

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point


class _Placeholder(_LazyTensor):
    """Loads as zeros that take no memory, in the dtype that transformers chooses."""

    def __getitem__(self, index: Any) -> Any:
        return self

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros((), dtype=dtype or self.dtype, device=device).expand(self.shape)


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype | None:
    """Return the dtype of most stored values if it is a float of 16 bits or more, else None."""
    entries: collections.Counter[torch.dtype] = collections.Counter()
    for stored in checkpoint.tensors.values():
        entries[stored.dtype] += math.prod(stored.shape)
    dtype = max(entries, key=entries.__getitem__, default=torch.uint8)
    return dtype if dtype.is_floating_point and dtype.itemsize > 1 else None


def from_checkpoint(
    skeleton: Any,
    checkpoint: Checkpoint,
    model_args: tuple[Any, ...],
    options: dict[str, Any],
    packed: bool,
    with_mask: bool,
) -> tuple[Any, dict[str, Any]]:
    """Return a new model with the checkpoint's weights, and transformers' loading info.

    `skeleton` is a model on the meta device, which gives the class and the config. `model_args` and
    `options` are passed to `from_pretrained`. `packed` packs the sparse weights, and `with_mask`
    restores the masks.
    """
    state = unwrapped_state_dict(skeleton)
    sources, names = _match_keys(skeleton, checkpoint, options.get("key_mapping"))
    if options.get("ignore_mismatched_sizes"):
        sources = {name: s for name, s in sources.items() if s.shape == state[name].shape}
    elif not getattr(skeleton.config, "quantization_config", None):
        require_shapes(sources, state)

    deferred = set()
    if str(options.get("device_map") or "cpu") == "cpu":
        # Tied weights are not deferred, so that transformers sees their values when it ties them.
        ties = skeleton.all_tied_weights_keys
        untied = dict(skeleton.named_parameters()).keys() - {*ties, *ties.values()}
        for name in untied & sources.keys():
            if sources[name].packing is not None or (packed and len(sources[name].shape) > 1):
                deferred.add(name)
    deferred_keys = {key for key, name in names.items() if name in deferred}
    model, info = _from_pretrained(skeleton, checkpoint, deferred_keys, *model_args, **options)
    restore_state(model, checkpoint, packed, with_mask, sources, deferred)
    return model, info


def restore_state(
    model: Any,
    checkpoint: Checkpoint | None,
    packed: bool = False,
    with_mask: bool = True,
    sources: Mapping[str, Stored] | None = None,
    deferred: Collection[str] = (),
) -> int:
    """Finish a model that transformers has loaded: read the deferred weights, then mask and pack.

    Args:
        model: The loaded model.
        checkpoint: None if transformers read uncompressed files by itself.
        packed: Pack the sparse weights.
        with_mask: Restore the masks, which record each weight's pruned entries.
        sources: The stored tensors under the model's names, if they are already known.
        deferred: The names of the weights that are still placeholders.

    Returns:
        The number of quantized weights that were found in the model and are not offloaded.
    """
    if sources is None:
        sources = {} if checkpoint is None else _match_keys(model, checkpoint)[0]
    weights, quantized_count = weights_of(model), 0
    # The restorer gives each weight its mask or its quantized form, and packs it if requested.
    restorer = Restorer(model, weights, checkpoint, packed, with_mask)
    for weight in weights:
        stored = next((sources[slot.name] for slot in weight.slots if slot.name in sources), None)
        if stored is None:
            # Either there is no checkpoint, or transformers assembled the weight from other
            # tensors.
            restorer.restore_mask(weight, _mask_of_converted(model, checkpoint, weight.name))
            continue
        # An offloaded weight is on the meta device, and cannot hold quantized tensors.
        is_quantized = stored.packing is not None and not weight.tensor.is_meta
        quantized_count += is_quantized
        if is_quantized and stored.shape != weight.tensor.shape:
            continue  # Under `ignore_mismatched_sizes`, transformers has initialized a new weight.
        # If the layer cannot hold quantized tensors, the weight is loaded as floats below.
        if is_quantized and restorer.restore_quantized(weight, stored):
            continue
        if weight.name in deferred:
            replace_tensor(weight, stored.read().to(weight.tensor.dtype))
        elif is_quantized:
            # When the user calls transformers' own `from_pretrained`, asp's plug-in for it
            # (quantizer.py) loads a quantized weight as zeros, to be filled in here.
            weight.tensor.detach().copy_(stored.read())
        # `stored.kept` is a function that reads the boolean mask itself.
        restorer.restore_mask(weight, stored.mask, stored.kept)
    restorer.warn_about_skipped_weights()
    offloaded = [sources.get(weight.name) for weight in weights if weight.tensor.is_meta]
    if with_mask and any(stored and stored.mask for stored in offloaded):
        warnings.warn("weights that device_map offloads get no masks.", stacklevel=2)
    return quantized_count


def prepare_transformers_model(model: Any, checkpoint: Checkpoint) -> dict[str, Stored]:
    """Prepare an existing model for `asp.load_compressed`. Return the stored tensors by name.

    This also restores the *exclusions*, the list of weights that the user keeps out of pruning. And
    it computes any buffer that is on the meta device and that checkpoints do not hold, such as
    rotary frequencies.
    """
    state, (sources, names) = unwrapped_state_dict(model), _match_keys(model, checkpoint)
    require_shapes(sources, state)
    exclusions.load_from_config(model, read_optional_json(checkpoint.path / CONFIG))
    weights = parameters_and_buffers(model).values()
    unfilled = [weight for weight in weights if weight.tensor.is_meta and weight.name not in state]
    # The usual case: every key maps straight to a name, and the model needs nothing else.
    # `unsaved_keys` are those that the model's class leaves out of its checkpoints.
    if len(names) == len(checkpoint.with_aliases()) and not unfilled and not unsaved_keys(model):
        return sources

    # transformers must convert or compute some tensors. So let it load a second model, `helper`,
    # and take those tensors from there. All other weights of `helper` are placeholders.
    helper, info = _from_pretrained(model, checkpoint, names)
    if mismatched := [*info["missing_keys"], *info["unexpected_keys"]]:
        raise ValueError(
            f"{checkpoint.path} does not fit {type(model).__name__}: only one of them has "
            f"{min(mismatched)!r}."
        )
    for buffer in unfilled:
        replace_tensor(buffer, helper.get_buffer(buffer.name))
    for weight in parameters_and_buffers(helper).values():
        name, tensor = weight.name, weight.tensor
        if name in state and not any(slot.name in sources for slot in weight.slots):
            # Wrap the converted tensor so that it reads as if it had been stored under this name.
            # A `Part` is one safetensors entry, and its last field is the function that reads it.
            part = Part(checkpoint.path, name, tensor.dtype, tuple(tensor.shape), tensor.detach)
            mask = _mask_of_converted(model, checkpoint, name)
            sources[name] = Stored(name, part.shape, [part], mask=mask)
    return sources


def _from_pretrained(
    template: Any, checkpoint: Checkpoint, deferred: Collection[str], /, *args: Any, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """Have transformers load a new model of the template's class and config from lazy tensors.

    The checkpoint's keys in `deferred` load as placeholders. The other arguments are passed to
    `from_pretrained`.
    """
    state = {
        key: (_Placeholder if key in deferred else _LazyTensor)(stored)
        for key, stored in checkpoint.with_aliases().items()
    }
    options = {**options, "config": copy.deepcopy(template.config), "output_loading_info": True}
    if {options.get("dtype"), options.get("torch_dtype")} <= {None, "auto"}:
        options["dtype"] = stored_dtype(checkpoint) or "auto"
    return type(template).from_pretrained(None, *args, state_dict=state, **options)  # type: ignore[no-any-return]


def _match_keys(
    model: Any, checkpoint: Checkpoint, key_mapping: dict[str, str] | None = None
) -> tuple[dict[str, Stored], dict[str, str]]:
    """Find the stored tensors that transformers loads without fusing, splitting or transposing.

    Returns:
        Two dicts for those tensors: from name to stored tensor, and from key to name.
    """
    tensors = checkpoint.with_aliases()
    names = renamed_keys(model, unwrapped_state_dict(model), tensors, key_mapping)
    return {name: tensors[key] for key, name in names.items()}, names


def _mask_of_converted(model: Any, checkpoint: Checkpoint | None, name: str) -> MaskNote | None:
    """Return the mask note of a weight that transformers assembles from several stored tensors.

    Such a note is filed under the weight's name in the saved model. A model with a task head puts
    `base_model_prefix` before its names, and a model without a head does not. The saved model and
    `model` may differ in this, so the name is tried with and without the prefix.
    """
    masks, prefix = {} if checkpoint is None else checkpoint.notes.masks, model.base_model_prefix
    spellings = (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}."))
    return next((masks[spelling] for spelling in spellings if spelling in masks), None)
