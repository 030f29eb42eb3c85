"""Loads a compressed checkpoint into a transformers model, one tensor at a time.

transformers renames, fuses and splits weights as it loads them, so its own loader must do that
work. It is given lazy tensors, which decompress when it reads them. A weight that will end up
packed or quantized is *deferred*: transformers gets a placeholder for it, and asp reads it
afterwards, so that the model is never wholly dense in memory.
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
    """Return the dtype that most entries have, or None unless it is a float of 16 bits or more."""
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
    `options` are passed to `from_pretrained`.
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
        checkpoint: None if transformers read plain files by itself.
        packed: Pack the sparse weights.
        with_mask: Restore the masks.
        sources: The stored tensors under the model's names, if they are already known.
        deferred: The names of the weights that are still placeholders.

    Returns:
        The number of quantized weights that were found in the model and are not offloaded.
    """
    if sources is None:
        sources = {} if checkpoint is None else _match_keys(model, checkpoint)[0]
    weights, quantized_count = weights_of(model), 0
    restorer = Restorer(model, weights, checkpoint, packed, with_mask)
    for weight in weights:
        stored = next((sources[slot.name] for slot in weight.slots if slot.name in sources), None)
        if stored is None:
            restorer.restore_mask(weight, _mask_of_converted(model, checkpoint, weight.name))
            continue
        # An offloaded weight is on the meta device, and cannot hold quantized tensors.
        is_quantized = stored.packing is not None and not weight.tensor.is_meta
        quantized_count += is_quantized
        if is_quantized and stored.shape != weight.tensor.shape:
            continue  # Under `ignore_mismatched_sizes`, transformers has initialized a new weight.
        if is_quantized and restorer.restore_quantized(weight, stored):
            continue
        if weight.name in deferred:
            replace_tensor(weight, stored.read().to(weight.tensor.dtype))
        elif is_quantized:  # The hook in quantizer.py loads such a weight as zeros.
            weight.tensor.detach().copy_(stored.read())
        restorer.restore_mask(weight, stored.mask, stored.kept)
    restorer.warn_about_skipped_weights()
    offloaded = [sources.get(weight.name) for weight in weights if weight.tensor.is_meta]
    if with_mask and any(stored and stored.mask for stored in offloaded):
        warnings.warn("weights that device_map offloads get no masks.", stacklevel=2)
    return quantized_count


def prepare_transformers_model(model: Any, checkpoint: Checkpoint) -> dict[str, Stored]:
    """Prepare an existing model for `asp.load_compressed`, and return its tensors by their names.

    This also restores the model's exclusions, and computes its buffers on the meta device that no
    checkpoint holds, such as rotary frequencies.
    """
    state, (sources, names) = unwrapped_state_dict(model), _match_keys(model, checkpoint)
    require_shapes(sources, state)
    exclusions.load_from_config(model, read_optional_json(checkpoint.path / CONFIG))
    weights = parameters_and_buffers(model).values()
    unfilled = [weight for weight in weights if weight.tensor.is_meta and weight.name not in state]
    if len(names) == len(checkpoint.with_aliases()) and not unfilled and not unsaved_keys(model):
        return sources

    # transformers must convert or compute some tensors. It does so while loading a second model,
    # in which all other weights are placeholders.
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
        Those tensors by their names in the model, and the model's name for each of their keys.
    """
    tensors = checkpoint.with_aliases()
    names = renamed_keys(model, unwrapped_state_dict(model), tensors, key_mapping)
    return {name: tensors[key] for key, name in names.items()}, names


def _mask_of_converted(model: Any, checkpoint: Checkpoint | None, name: str) -> MaskNote | None:
    """Return the mask note of a weight that transformers assembles from several stored tensors.

    Such a note is filed under the weight's name in the saved model. That model may have had a head
    where this one has none, or the reverse, so the name is tried with and without the prefix.
    """
    masks, prefix = {} if checkpoint is None else checkpoint.notes.masks, model.base_model_prefix
    spellings = (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}."))
    return next((masks[spelling] for spelling in spellings if spelling in masks), None)
