"""Gives each weight its mask or its quantized form back as it is loaded, and packs it on request.

To *pack* a weight is to replace it by the compact form that asp's kernels read. Each weight is
packed before the next is loaded, so the whole model is never dense in memory.

A `Weight` is a parameter together with the module attributes that hold it. A `Stored` is a tensor
in the checkpoint. A weight's *mask* records which of its entries are pruned. Its `input_dim` is the
dimension that its matmul sums over, and its *exclusion* is the reason why the user excluded it from
pruning, or None.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from dataclasses import replace

import torch
from torch import Tensor, nn

from asp import _native
from asp.checkpoint.metadata import MaskNote
from asp.checkpoint.reader import Checkpoint
from asp.checkpoint.stored import Stored
from asp.inference.packer import Packer, input_dim_and_experts
from asp.layers.candidates import find_candidates
from asp.layers.exclusions import excluded_parameters
from asp.state import model_state
from asp.state.mask import Mask
from asp.state.weights import Weight


class Restorer:
    """Restores asp's state for the weights of a model that is being loaded.

    If the checkpoint records masks, the model gets exactly those masks. Otherwise each prunable
    weight with at least 10% zeros gets its non-zeros as its mask.

    Args:
        model: The model that is being loaded.
        weights: The weights that will be passed to the methods.
        checkpoint: None if another library read the files.
        packed: Pack each sparse weight.
        with_mask: False to leave the weights without masks.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Collection[Weight],
        checkpoint: Checkpoint | None,
        packed: bool,
        with_mask: bool,
    ) -> None:
        # These are the weights that asp can prune. `_input_dims` holds None for any other weight.
        prunable = find_candidates(model, trace=False)
        input_dims = {id(layer.weight.tensor): layer.input_dim for layer in prunable}
        exclusions = excluded_parameters()
        # These are keyed by `Weight`, because loading may replace a weight's tensor.
        self._input_dims = {weight: input_dims.get(id(weight.tensor)) for weight in weights}
        self._exclusions = {weight: exclusions.get(id(weight.tensor)) for weight in weights}
        self._infers_masks = checkpoint is None or not checkpoint.notes.masks
        # A `Packer` queues packed weights, and its `apply` puts them into the model. `_packer` is
        # for sparse float weights, and `_quantizer` for weights that were saved quantized.
        self._packer = Packer(model) if packed else None
        # `_native.missing` says why asp's C++ extension is unavailable, or is None.
        can_quantize = checkpoint is not None and checkpoint.is_quantized and not _native.missing
        self._quantizer = Packer(model, "quantize") if can_quantize else None
        self._with_mask = with_mask
        # Each quantized weight that had to be loaded as floats, as "name: reason".
        self._dequantized: list[str] = []

    def restore_quantized(self, weight: Weight, stored: Stored) -> bool:
        """Load a quantized weight as it is stored, and return whether that was possible.

        If this returns False, the caller must fill the weight with floats.
        """
        # Only a quantized weight has a `packing`, which describes its dense shape and its mask.
        if (packing := stored.packing) is None:
            return False
        reason = _native.missing
        if self._quantizer is not None:
            reason = self._quantizer.unsupported_reason(weight, allow_embedding=True)
            # `experts` is the number of matrices in a stacked mixture-of-experts weight, or 0.
            stored_as = packing.input_dim, packing.experts
            if reason is None and input_dim_and_experts(weight) != stored_as:
                reason = "it was saved from another kind of layer"
        if self._quantizer is None or (reason := self._exclusions[weight] or reason) is not None:
            self._dequantized.append(f"{weight.name!r}: {reason}")
            return False
        packed = stored.read_packed()
        # The first tensor becomes the layer's parameter, so it must follow the model's dtype. The
        # others, such as indices, keep the dtypes that they were stored in.
        first, *others = packed.tensors
        first = first if weight.tensor.is_meta else first.to(weight.tensor.dtype)
        if not self._with_mask:
            # These two fields describe the mask. `kept_zeros` lists unpruned entries that are zero.
            packing = replace(packing, pattern=None, kept_zeros=None)
        if old_mask := model_state.mask_of(weight):
            # A 2D pattern is N:M along both rows and columns.
            old_mask.warn_if_2d_pattern_replaced(packing.pattern)
        self._quantizer.add(weight, packing, packed._replace(tensors=(first, *others)))
        self._quantizer.apply()
        weight.tensor = torch.empty(0)  # Drop the last reference to the dense tensor.
        return True

    def restore_mask(
        self, weight: Weight, note: MaskNote | None, read_kept: Callable[[], Tensor] | None = None
    ) -> None:
        """Set the mask of a weight whose values are loaded, and then pack it if that was requested.

        `note` gives the saved mask's pattern and input dimension, and is None if no mask was saved.
        `read_kept` returns the saved mask as a boolean tensor that is True for unpruned elements.
        Without `read_kept`, the non-zeros count as unpruned.
        """
        if not isinstance(weight.tensor, nn.Parameter) or weight.tensor.is_meta:
            return
        with torch.inference_mode(False):
            mask = self._mask(weight, note, read_kept) if self._with_mask else None
        if mask and (old_mask := model_state.mask_of(weight)):
            old_mask.warn_if_2d_pattern_replaced(mask.pattern)
        model_state.set_mask(weight, mask)
        input_dim = self._input_dims[weight] if note is None else note.input_dim
        if self._packer is not None and input_dim is not None:
            del mask  # So that packing can free it.
            _native.return_freed_memory()  # glibc would otherwise hold on to freed tensors' memory.
            self._packer.plan_if_sparse(weight, input_dim, self._exclusions[weight])
            if self._packer.apply():  # True if the weight was packed.
                weight.tensor = torch.empty(0)  # Drop the last reference to the dense tensor.
            _native.return_freed_memory()

    def warn_about_skipped_weights(self) -> None:
        """Warn if quantized weights were loaded as floats, or if nothing could be packed."""
        if self._dequantized:
            count, example = len(self._dequantized), self._dequantized[0]
            warnings.warn(
                f"{count} quantized weights are loaded as floats. {example}.", stacklevel=2
            )
        if self._packer is not None and (message := self._packer.nothing_packed_message()):
            warnings.warn(message, stacklevel=2)

    def _mask(
        self, weight: Weight, note: MaskNote | None, read_kept: Callable[[], Tensor] | None
    ) -> Mask | None:
        """Return the saved mask, or one inferred from the weight's zeros, or None for no mask."""
        tensor, input_dim = weight.tensor.detach(), self._input_dims[weight]
        if note is not None:
            mask = Mask(read_kept() if read_kept else tensor.bool(), *note, weight.name)
            mask.kept_like(tensor)  # Moves it to the weight's device, memory format and shards.
            return mask
        if not self._infers_masks or self._exclusions[weight] is not None or input_dim is None:
            return None
        return Mask.inferred(tensor, input_dim, weight.name)
