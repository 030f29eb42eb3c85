"""Feed a compressed checkpoint to transformers' loader, a tensor at a time."""

from __future__ import annotations

import collections
import copy
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from asp._compat.modules import unsaved_keys
from asp._compat.transformers import renamed_keys
from asp.checkpoint import loading
from asp.checkpoint.loading import Source
from asp.checkpoint.reader import Checkpoint
from asp.checkpoint.restoring import Restorer
from asp.checkpoint.stored import Stored
from asp.state.weights import plain_state, weights_of


class _Unread:
    """What transformers expects of a slice of a safetensors file."""

    def __init__(self, stored: Stored) -> None:
        self._stored, self.dtype, self.shape = stored, stored.dtype, torch.Size(stored.shape)

    def __getitem__(self, index: Any) -> Any:
        return self._stored.read()[index]

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point


class _Deferred(_Unread):
    """Loads as a placeholder that takes no memory, in the dtype that transformers chooses."""

    def __getitem__(self, index: Any) -> Any:
        return self

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros((), dtype=dtype or self.dtype, device=device).expand(self.shape)


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype | str:
    entries: collections.Counter[torch.dtype] = collections.Counter()
    for stored in checkpoint.tensors.values():
        entries[stored.dtype] += torch.Size(stored.shape).numel()
    dtype = max(entries, key=entries.__getitem__, default=torch.uint8)
    return dtype if dtype.is_floating_point and dtype.itemsize > 1 else "auto"


def from_checkpoint(
    skeleton: Any,
    checkpoint: Checkpoint,
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    packed: bool,
    with_mask: bool,
) -> tuple[Any, dict[str, Any]]:
    """A model like `skeleton`, which is on the meta device, and transformers' loading info."""
    tensors, entries = checkpoint.with_aliases(), skeleton.state_dict()
    names = renamed_keys(skeleton, plain_state(skeleton), tensors, options.get("key_mapping"))
    sources = _by_name(checkpoint, names)
    if options.get("ignore_mismatched_sizes"):
        sources = {
            name: each for name, each in sources.items() if each.shape == entries[name].shape
        }
    elif not getattr(skeleton.config, "quantization_config", None):
        for name, source in sources.items():
            loading.require_shape(name, source, entries[name])

    deferred: set[str] = set()
    if str(options.get("device_map") or "cpu") == "cpu":
        ties = skeleton.all_tied_weights_keys
        own = set(dict(skeleton.named_parameters())) - {*ties, *ties.values()}
        deferred = {
            name
            for name in own & set(sources)
            if sources[name].int8 or (packed and len(sources[name].shape) > 1)
        }
    keys = {key for key, name in names.items() if name in deferred}
    model, info = _build(skeleton, checkpoint, keys, arguments, options)
    restore(model, checkpoint, packed, with_mask, sources, deferred)
    return model, info


def restore(
    model: Any,
    checkpoint: Checkpoint | None,
    packed: bool,
    with_mask: bool,
    sources: Mapping[str, Source] | None = None,
    deferred: Collection[str] = (),
) -> int:
    """After transformers has loaded a model: read what was deferred, and mask and pack it.

    Returns how many int8 weights it saw to.
    """
    if sources is None and checkpoint is not None:
        sources = _by_name(
            checkpoint, renamed_keys(model, plain_state(model), checkpoint.with_aliases())
        )
    sources, weights = sources or {}, weights_of(model)
    restorer, in_int8 = Restorer(model, weights, checkpoint, packed, with_mask), 0
    for weight in weights:
        source = next((sources[p.name] for p in weight.places if p.name in sources), None)
        if source is not None:
            in_int8 += source.int8 is not None and not weight.tensor.is_meta
            if source.int8 is not None and source.shape != weight.tensor.shape:
                continue  # under `ignore_mismatched_sizes`, transformers has made a new one
            # An offloaded weight has no place to hold int8 in.
            if restorer.restore_int8(weight, None if weight.tensor.is_meta else source.int8):
                continue
            if weight.name in deferred:
                loading.replace(weight, source.read().to(weight.tensor.dtype))
            elif source.int8 is not None and not weight.tensor.is_meta:
                weight.tensor.detach().copy_(source.read())  # asp's hook left zeros there
            restorer.restore(weight, source.mask, source.kept)
        else:
            restorer.restore(weight, _converted_mask(model, checkpoint, weight.name), None)
    restorer.finish()
    offloaded = [sources.get(each.name) for each in weights if each.tensor.is_meta]
    if with_mask and any(source and source.mask for source in offloaded):
        warnings.warn("weights that device_map offloads get no masks.", stacklevel=2)
    return in_int8


def sources_for(model: Any, checkpoint: Checkpoint) -> dict[str, Source]:
    """For `load_compressed`: the checkpoint under the model's own names."""
    tensors = checkpoint.with_aliases()
    entries = plain_state(model)
    names = renamed_keys(model, entries, tensors)
    sources = _by_name(checkpoint, names)
    for name, source in sources.items():
        loading.require_shape(name, source, entries[name])
    unfilled = [
        each
        for each in loading.tensors_of(model).values()
        if each.tensor.is_meta and each.name not in entries
    ]
    if len(names) == len(tensors) and not unfilled and not unsaved_keys(model):
        return sources

    # A twin, of placeholders but for what transformers has to fuse or compute.
    options = {"dtype": stored_dtype(checkpoint)}
    twin, info = _build(model, checkpoint, set(names), (), options)
    if faults := [*info["missing_keys"], *info["unexpected_keys"]]:
        raise ValueError(
            f"{checkpoint.path} does not fit {type(model).__name__}: only one of them has "
            f"{min(faults)!r}."
        )
    for buffer in unfilled:
        loading.replace(buffer, twin.get_buffer(buffer.name))
    for weight in loading.tensors_of(twin).values():
        if weight.name in entries and not any(place.name in sources for place in weight.places):
            tensor, mask = weight.tensor, _converted_mask(model, checkpoint, weight.name)
            sources[weight.name] = Source(tuple(tensor.shape), tensor.detach, checkpoint.path, mask)
    return sources


def _build(
    like: Any,
    checkpoint: Checkpoint,
    deferred_keys: Collection[str],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
) -> tuple[Any, dict[str, Any]]:
    state = {
        key: (_Deferred if key in deferred_keys else _Unread)(stored)
        for key, stored in checkpoint.with_aliases().items()
    }
    options = {**options, "config": copy.deepcopy(like.config), "output_loading_info": True}
    return type(like).from_pretrained(None, *arguments, state_dict=state, **options)  # type: ignore[no-any-return]


def _by_name(checkpoint: Checkpoint, names: Mapping[str, str]) -> dict[str, Source]:
    sources = loading.sources_of(checkpoint)
    return {name: sources[key] for key, name in names.items()}


def _converted_mask(model: Any, checkpoint: Checkpoint | None, name: str) -> Any:
    """A weight that is stored in pieces has its mask noted under the model's name for it."""
    masks, prefix = {} if checkpoint is None else checkpoint.notes.masks, model.base_model_prefix
    spellings = (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}."))
    return next((masks[each] for each in spellings if each in masks), None)
