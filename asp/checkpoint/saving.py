"""Collects a model's tensors and masks for saving, also if the model is packed or sharded.

A *packed* layer holds its weight in the compact form that asp's kernels read, which may also be
quantized. *Sharded* means split over the ranks of a distributed job, as by FSDP. A *mask* records
which entries of a weight were pruned (its boolean tensor `kept` is False there), and their pattern,
such as 2:4.
"""

from __future__ import annotations

import contextlib
import json
import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, cast

from torch import Tensor, nn

from asp._compat.rescaled_weights import rescaled_linears
from asp._native import is_plain_tensor
from asp._progress import progress
from asp.checkpoint.metadata import MaskNote
from asp.checkpoint.writer import Writer
from asp.distributed import sharding
from asp.inference.packed_layers import PackedLayer, packed_weights
from asp.inference.packed_state import PACKED_KEYS
from asp.inference.read_only import ReadOnly
from asp.layers.exclusions import exclusions_by_name
from asp.masks.checks import require_values
from asp.state import model_state
from asp.state.mask import Mask
from asp.state.weights import unwrapped_state_dict


class StateToSave:
    """A model's `state_dict` as it would be if the model were not packed, and its masks.

    A packed weight appears in `state` as a lazy tensor, which is unpacked only when it is read.
    """

    def __init__(self, model: nn.Module) -> None:
        self.state = unwrapped_state_dict(model)
        # The parameters that are excluded from pruning, each with the reason.
        self.exclusions = exclusions_by_name(model)
        # The mask of each tensor, keyed by `tensor_identity`. For a packed weight the value is its
        # layer, which can rebuild the mask.
        self._masks: dict[Hashable, Mask | PackedLayer | None] = {
            tensor_identity(weight.tensor): mask
            for weight, mask in model_state.masked_weights(model)
        }
        for weight in packed_weights(model):
            # `slots` lists the module attributes that hold the weight. Tied weights have several.
            layer = cast(PackedLayer, weight.slots[0].module)
            # Swap the packed values for the lazy dense tensor `layer.weight`, and drop the layer's
            # other packed entries, such as "weight_indices".
            for key in self._replace(weight.tensor, layer.weight, layer):
                for packed_key in PACKED_KEYS:
                    self.state.pop(key + packed_key.removeprefix("weight"), None)
        for linear, divisor in rescaled_linears(model).items():
            # RWKV divides some weights in place for inference, and would do so again after loading.
            # So multiply them back, and store the trained values.
            if divisor != 1:
                divided = cast(Tensor, linear.weight)
                self._replace(divided, divided.detach() * divisor, self._mask_of(divided))

    def save(self, write: Callable[[], object]) -> None:
        """Call `write`. For a sharded model, gather the tensors and call it on the first rank only.

        Every rank of a sharded model must call this. All of them raise if `write` fails.
        """
        shard = next(filter(sharding.is_sharded, self.state.values()), None)
        if shard is None:
            write()
            return
        is_writer, failure = sharding.is_first_rank(shard), None
        self._gather(is_writer)
        try:
            if is_writer:
                write()
        except BaseException as error:
            failure = f"{type(error).__name__}: {error}"
            raise
        finally:
            failure = sharding.from_first_rank(failure, shard)  # The other ranks wait here.
        if failure is not None:
            raise RuntimeError(f"the first rank could not save ({failure})")

    def write(self, entries: Mapping[str, Any], writer: Writer) -> None:
        """Add `entries` to the writer. Tied tensors are stored once.

        The values of `entries` come from `state`, but the caller may have renamed the keys.
        Non-tensors and tied names go into `writer.notes`, which is saved as JSON in the header.
        """
        first_names: dict[Hashable, str] = {}
        for name, value in progress(entries.items(), "Saving"):
            if not isinstance(value, Tensor):
                writer.notes.values[name] = _require_json(name, value)
            elif (first := first_names.setdefault(tensor_identity(value), name)) != name:
                writer.notes.aliases[name] = first
            elif (layer := self.quantized_layer(value)) is not None:
                mask = self.checked_mask(name, value)
                # `packing` describes the weight's dense shape and its mask.
                packing = replace(layer.packing, pattern=mask.pattern if mask else None)
                # `readable_weight` returns the packed tensors on the CPU, still quantized.
                writer.add_quantized(name, packing, layer.readable_weight())
            elif mask := self.checked_mask(name, value):
                note = MaskNote(mask.pattern, mask.input_dim)
                writer.add(name, dense_values(value), note, mask.kept)
            else:
                writer.add(name, dense_values(value))

    def checked_mask(self, name: str, tensor: Tensor) -> Mask | None:
        """Return the mask to save with a tensor of `state`, or None if it has no mask.

        If the tensor's zeros no longer follow the mask's pattern, this warns and returns None.
        """
        require_values(tensor, repr(name))  # Raises for an uninitialized or meta tensor.
        mask = self._mask_of(tensor)
        if not isinstance(mask, Mask):  # It is None or a packed layer.
            return None if mask is None else mask.mask(name)
        # `warn_if_lost` updates the mask if other sparse values were loaded into the weight.
        # `gathered` returns an unsharded copy of the mask, so the model's own stays unchanged.
        values, mask = mask.gathered(tensor.detach())
        if mask.warn_if_lost(values, "is saved as it is, with no mask"):
            return None
        # `asp.prepare` marks a weight to be pruned during training. It gives the weight a mask that
        # prunes nothing yet, and a `target` pattern.
        if mask.is_dense and mask.target is not None:
            warnings.warn(
                f"{name!r} was prepared for {mask.target}, but is saved unpruned. If this model is "
                "an average of weights, call asp.apply_masks(ema, source=model) first.",
                stacklevel=2,
            )
        return mask

    def quantized_layer(self, tensor: object) -> PackedLayer | None:
        """Return the layer that holds a value of `state` as its quantized weight, if any does."""
        layer = self._mask_of(tensor) if isinstance(tensor, Tensor) else None
        return layer if isinstance(layer, PackedLayer) and layer.is_quantized else None

    def _mask_of(self, tensor: Tensor) -> Mask | PackedLayer | None:
        return self._masks.get(tensor_identity(tensor))

    def _replace(self, old: Tensor, new: Tensor, mask: Mask | PackedLayer | None) -> list[str]:
        """Put `new` in place of `old` in `state`, and return the keys that it has there."""
        keys = [key for key, value in self.state.items() if value is old]
        self.state.update(dict.fromkeys(keys, new))
        self._masks[tensor_identity(new)] = mask
        return keys

    def _gather(self, is_writer: bool) -> None:
        """Move whole copies of the sharded tensors and masks to the writing rank's CPU."""
        shards = {id(value): value for value in self.state.values() if sharding.is_sharded(value)}
        for shard in shards.values():
            if shard.is_meta:
                continue  # `checked_mask` raises the error for it.
            if isinstance(mask := self._mask_of(shard), Mask):
                values, mask = mask.gathered(shard)
            else:
                values = sharding.gather_full(shard)
            if is_writer:
                if isinstance(mask, Mask):
                    mask.kept = mask.kept.cpu()
                self._replace(shard, values.cpu(), mask)


def dense_values(tensor: Tensor) -> Tensor:
    """Return the values of a tensor in `StateToSave.state`, and unpack them if need be.

    A `ReadOnly` is the lazy tensor that stands for a packed weight.
    """
    return tensor.make() if isinstance(tensor, ReadOnly) else tensor.detach()


def tensor_identity(tensor: Tensor) -> Hashable:
    """Return a key that is equal for two tensors that are the same view of the same memory."""
    # Sparse layouts and subclasses, such as DTensor, are not "plain": they have no usable address.
    if not is_plain_tensor(tensor) or tensor.is_meta or tensor.numel() == 0:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _require_json(name: str, value: object) -> object:
    """Return the value if it survives a round trip through JSON, and raise otherwise."""
    with contextlib.suppress(TypeError, ValueError):
        if json.loads(json.dumps(value)) == value:
            return value
    raise ValueError(
        f"{name!r} is a {type(value).__name__} that JSON cannot hold exactly, and asp never "
        "pickles. Return a tensor or plain lists, dicts, strings and numbers from get_extra_state."
    )
