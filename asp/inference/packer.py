"""Decides which weights can be packed, and replaces them. `pack`, `quantize` and loading use it.

To *pack* a weight is to replace it by the compact tensors that asp's CPU kernels read. A `Weight`
is a parameter with its *slots*, the module attributes that hold it; a tied weight has several. A
`Packing` holds what is needed to restore the dense weight. A *mask* records which entries are
pruned. A *stack* is one parameter with the weights of all experts of a mixture-of-experts layer.
"""

from __future__ import annotations

import torch
from torch import nn

from asp import _native
from asp._compat.modules import inherits_conv_forward
from asp._compat.rescaled_weights import rescaled_linears
from asp._compat.tensors import quantized_dtype
from asp.formats import table
from asp.formats.format import PackedWeight
from asp.formats.panels import DTYPES
from asp.inference import foreign_saves
from asp.inference.packed_layers import PackedLayer, make_packed
from asp.inference.packed_stacks import PackedStack, pack_stack
from asp.inference.packing import Packing, kernel_view
from asp.layers import fused_path
from asp.layers.experts import count_experts, stacks_of
from asp.masks.checks import infer_pattern
from asp.state import model_state, runs
from asp.state.weights import Weight, WeightSlot

_GPT2_FORWARD = "transformers.pytorch_utils.Conv1D.forward"


class Packer:
    """Collects packed weights for a model. The model does not change until `apply` is called.

    `verb` is "pack" or "quantize", and is used in messages.
    """

    def __init__(self, root: nn.Module, verb: str = "pack") -> None:
        _native.require(verb)  # This raises if asp's C++ extension is not built.
        self._root, self._verb = root, verb
        # Loading a checkpoint calls `apply` once for each weight. To keep that cheap, the model is
        # searched only here for the four kinds of module that need special handling.
        # `nn.MultiheadAttention` reads its submodules' weights directly, so they cannot be packed.
        self._read_by_attention = fused_path.read_by_attention(root)
        self._encoders = [m for m in root.modules() if isinstance(m, nn.TransformerEncoderLayer)]
        self._rescaled = rescaled_linears(root)  # RWKV divides some weights in place for inference.
        # The modules that have a save method of another library, such as `save_pretrained`.
        self._savers = list(filter(foreign_saves.save_methods, root.modules()))
        # The weights that `apply` will replace.
        self._plans: list[tuple[Weight, Packing, PackedWeight]] = []
        self._skipped: dict[str, str] = {}  # The reason for each skipped weight, by its name.

    def plan_if_sparse(self, weight: Weight, input_dim: int, exclusion: str | None) -> None:
        """Plan to pack a sparse weight without quantizing it. A dense weight is ignored.

        `input_dim` is the dimension that the matmul sums over. `exclusion` is the reason to show if
        the user has excluded the layer, and otherwise None.
        """
        # A weight that another library has quantized is not ignored, but reported as skipped.
        if quantized_dtype(weight.tensor) is None and not _is_sparse(weight, input_dim):
            return
        if reason := exclusion or self.unsupported_reason(weight):
            return self.skip(weight, reason)
        tensor, mask = weight.tensor.detach(), model_state.mask_of(weight)
        input_dim, experts = input_dim_and_experts(weight)
        with torch.inference_mode(False):
            # `kernel_view` puts the outputs first and the inputs second, as the kernels expect.
            # `pack_trimmed` packs it without quantizing, into tensors that are no larger than these
            # values need. Spare room would only help to pack other values into them later.
            packed = table.pack_trimmed(kernel_view(tensor, input_dim, experts))
        if sum(part.nbytes for part in packed.tensors) >= tensor.nbytes:
            return self.skip(weight, "packing would not make it smaller")
        self.add(weight, Packing.of(packed, tensor, input_dim, mask, experts), packed)

    def add(self, weight: Weight, packing: Packing, packed: PackedWeight) -> None:
        """Plan to replace `weight` by `packed`."""
        self._plans.append((weight, packing, packed))

    def skip(self, weight: Weight, reason: str) -> None:
        """Record why a weight is not packed, for `asp.summary` and for error messages."""
        self._skipped[weight.name] = reason
        done = self._verb.removesuffix("e") + "ed"
        # `runs` logs which kernel runs each of a weight's matmuls, and `OUTPUT` names the matmul of
        # the forward pass. The summary will show that it uses the dense kernel, and why.
        runs.record_run(weight.tensor, runs.OUTPUT, runs.Run(runs.DENSE, f"not {done}: {reason}"))

    def unsupported_reason(self, weight: Weight, allow_embedding: bool = False) -> str | None:
        """Return why the weight cannot be packed, or None if it can."""
        tensor = weight.tensor
        if quantized_dtype(tensor) is not None:
            return runs.QUANTIZED_ELSEWHERE  # The text "another library has quantized it...".
        # A plain tensor is a strided `Tensor` or `Parameter`, and not a subclass such as DTensor.
        if not _native.is_plain_tensor(tensor):
            return f"no kernel for a {type(tensor).__name__} in layout {tensor.layout}"
        if not (tensor.is_cpu or tensor.is_meta) or tensor.dtype not in DTYPES:
            return f"no sparse kernel for {tensor.dtype} on {tensor.device.type}"
        if any(slot.module in self._rescaled for slot in weight.slots):
            return "the model rescales it in place"
        input_dims = {
            None if slot.module in self._read_by_attention else _input_dim(slot, allow_embedding)
            for slot in weight.slots
        }
        if None in input_dims or len(input_dims) > 1:
            return "a layer using it is not a plain Linear, GPT-2 Conv1D or ungrouped Conv1d/2d"
        return None

    def apply(self) -> bool:
        """Replace the planned weights in the model, and return whether there were any."""
        plans, self._plans = self._plans, []
        for weight, packing, packed in plans:
            values, *others = packed.tensors
            parameter = nn.Parameter(values, weight.tensor.requires_grad)
            model_state.set_mask(weight, None)
            # Make any optimizer that still holds the old parameter raise, as its steps would be
            # lost.
            model_state.record_replaced(weight.tensor, by=f"asp.{self._verb}")
            packed = packed._replace(tensors=(parameter, *others))
            for slot in {slot.module: slot for slot in weight.slots}.values():
                # `experts` is 0 unless the weight is a stack, which moves into a new `PackedStack`
                # child module. Any other layer becomes a `PackedLayer` in place.
                if packing.experts and not isinstance(slot.module, PackedStack):
                    pack_stack(slot, packing, packed)
                else:
                    make_packed(slot.module, packing, packed)
        # An encoder layer's fused fast path would bypass the `forward` of its packed linears.
        for encoder in self._encoders if plans else ():
            fused_path.disable_fast_path(encoder)
        # Other libraries cannot load packed tensors, so their save methods must now raise.
        for saver in self._savers if plans else ():
            foreign_saves.guard(saver)
        return bool(plans)

    def nothing_packed_message(self) -> str | None:
        """Explain why the model has no packed or planned weight, or return None if it has one."""
        if self._plans or any(isinstance(m, PackedLayer) for m in self._root.modules()):
            return None
        return self.skipped_message("no weight is sparse. Call asp.prune_model first.")

    def skipped_message(self, default: str) -> str:
        """List the first few skipped weights and their reasons; if none, give `default`."""
        first = list(self._skipped.items())[:5]
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in first) or f" {default}"
        return f"nothing to {self._verb} in {type(self._root).__name__}:{reasons}"


def input_dim_and_experts(weight: Weight) -> tuple[int, int]:
    """Return the input dimension and `experts_of(weight)`, for a weight that can be packed."""
    return _input_dim(weight.slots[0], allow_embedding=True) or 0, experts_of(weight)


def experts_of(weight: Weight) -> int:
    """Return the number of experts in a stacked MoE weight, and 0 for other weights."""
    module, _, attribute = weight.slots[0]
    if isinstance(module, PackedLayer):
        return module.packing.experts
    return count_experts(module, weight.tensor) if attribute in stacks_of(module) else 0


def _is_sparse(weight: Weight, input_dim: int) -> bool:
    """Return whether the weight has a mask, or is at least 1% zeros (see `infer_pattern`)."""
    mask = model_state.mask_of(weight)
    if nn.parameter.is_lazy(weight.tensor) or weight.tensor.is_meta:
        return False
    if mask is None:
        return infer_pattern(weight.tensor, input_dim) is not None
    # This raises if the pruned entries have filled in, as after training without the mask.
    mask.require_pattern(weight.tensor, "packing")
    return True


def _input_dim(slot: WeightSlot, allow_embedding: bool) -> int | None:
    """Return the weight's input dimension, or None if `PackedLayer` cannot reproduce the layer."""
    module, forward = slot.module, type(slot.module).forward
    if isinstance(module, PackedLayer):
        return module.input_dim
    if slot.attribute in (stacks := stacks_of(module)):  # {attribute: input dimension}
        # After packing, the module's code gets a proxy object in place of the stack. That proxy
        # (stack_views.py) supports only the operations that transformers' own models use.
        is_known = forward.__module__.startswith("transformers.") and "forward" not in vars(module)
        has_experts = count_experts(module, getattr(module, slot.attribute)) > 0
        return stacks[slot.attribute] if is_known and has_experts else None
    if (
        slot.attribute != "weight"
        or "forward" in vars(module)
        or nn.utils.parametrize.is_parametrized(module)
    ):
        return None
    if f"{forward.__module__}.{forward.__qualname__}" == _GPT2_FORWARD:
        return 0  # GPT-2's Conv1D is a linear whose weight is [inputs, outputs].
    if isinstance(module, nn.Embedding):
        return 1 if allow_embedding and module.max_norm is None else None
    for plain in (nn.Conv1d, nn.Conv2d):
        if isinstance(module, plain) and forward is plain.forward:
            return 1 if module.groups == 1 and inherits_conv_forward(module, plain) else None
    return 1 if forward is nn.Linear.forward else None
