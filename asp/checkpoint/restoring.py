"""Give weights their masks or their int8 form back, and pack them, as each is loaded."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from asp import _native
from asp.checkpoint.metadata import MaskNote
from asp.checkpoint.quantized import Quantized
from asp.checkpoint.reader import Checkpoint
from asp.distributed.sharding import whole
from asp.inference.packer import Packer
from asp.layers.candidates import find_candidates
from asp.layers.exclusions import excluded_parameters
from asp.masks.checks import evident_pattern
from asp.state import model_state
from asp.state.mask import Mask
from asp.state.weights import Weight


class Restorer:
    """A checkpoint that records masks gives exactly those. Any other gives its layers' zeros."""

    def __init__(
        self,
        model: nn.Module,
        weights: Iterable[Weight],
        checkpoint: Checkpoint | None,
        packed: bool,
        with_mask: bool,
    ) -> None:
        dims = {
            id(each.weight.tensor): each.input_dim for each in find_candidates(model, trace=False)
        }
        excluded = excluded_parameters()
        # By `Weight`, as its tensor is replaced on the way.
        self._input_dims = {each: dims.get(id(each.tensor)) for each in weights}
        self._exclusions = {each: excluded.get(id(each.tensor)) for each in self._input_dims}
        self._adopts = checkpoint is None or not checkpoint.notes.masks
        self._packer = Packer(model) if packed else None
        can_quantize = checkpoint is not None and checkpoint.notes.int8 and not _native.missing
        self._quantizer = Packer(model, "quantize") if can_quantize else None
        self._with_mask, self._in_float = with_mask, dict[str, str]()

    def restore_int8(self, weight: Weight, stored: Quantized | None) -> bool:
        """False if the weight is still to be filled with floats."""
        if stored is None:
            return False
        quantizer, tensor = self._quantizer, weight.tensor
        reason = (
            _native.missing
            if quantizer is None
            else quantizer.unsupported_reason(weight, allow_embedding=True)
        )
        layout = stored.packing.input_dim, stored.packing.experts
        if reason is None and (Packer.input_dim(weight), Packer.experts(weight)) != layout:
            reason = "it was saved from another kind of layer"
        if quantizer is None or (reason := self._exclusions[weight] or reason) is not None:
            self._in_float[weight.name] = str(reason)
            return False
        packing, packed = stored.packing, stored.weight()
        ranges, *others = packed.tensors
        ranges = ranges.to(ranges.dtype if tensor.is_meta else tensor.dtype)
        packing = packing if self._with_mask else replace(packing, pattern=None, kept_zeros=None)
        if old := model_state.mask_of(weight):
            old.warn_if_flattened(packing.pattern)
        quantizer.add(weight, packing, packed._replace(tensors=(ranges, *others)))
        quantizer.apply()
        weight.tensor = torch.empty(0)  # frees the dense one
        return True

    def restore(
        self, weight: Weight, note: MaskNote | None, kept: Callable[[], Tensor] | None
    ) -> None:
        if not isinstance(weight.tensor, nn.Parameter) or weight.tensor.is_meta:
            return
        with torch.inference_mode(False):
            mask = self._mask(weight, note, kept) if self._with_mask else None
        if mask and (old := model_state.mask_of(weight)):
            old.warn_if_flattened(mask.pattern)
        model_state.set_mask(weight, mask)
        input_dim = self._input_dims[weight] if note is None else note.input_dim
        if self._packer is not None and input_dim is not None:
            del mask
            _native.return_freed_memory()
            self._packer.plan_if_sparse(weight, input_dim, self._exclusions[weight])
            if self._packer.apply():
                weight.tensor = torch.empty(0)  # frees the dense one
            _native.return_freed_memory()

    def finish(self) -> None:
        for name, reason in list(self._in_float.items())[:1]:
            warnings.warn(
                f"{len(self._in_float)} int8 weights are loaded as floats. {name!r}: {reason}.",
                stacklevel=2,
            )
        if (
            self._packer is not None
            and (message := self._packer.nothing_packed_message()) is not None
        ):
            warnings.warn(message, stacklevel=2)

    def _mask(
        self, weight: Weight, note: MaskNote | None, kept: Callable[[], Tensor] | None
    ) -> Mask | None:
        tensor, input_dim = weight.tensor.detach(), self._input_dims[weight]
        adopts = self._adopts and self._exclusions[weight] is None
        if note is None and adopts and input_dim is not None:
            pattern, kept = evident_pattern(whole(tensor), input_dim), None
            note = None if pattern is None else MaskNote(pattern, input_dim)
        if note is None:
            return None
        mask = Mask(tensor.bool() if kept is None else kept(), *note, weight.name)
        mask.kept_like(tensor)
        return mask
