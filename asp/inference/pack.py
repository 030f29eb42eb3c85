"""`pack` and `unpack`."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import Tensor, nn

from asp import _native
from asp._compat.modules import convolves_like, rescaled_linears
from asp._compat.tensors import quantized_dtype
from asp.distributed import fsdp
from asp.formats import table
from asp.formats.format import PackedWeight
from asp.formats.panels import DTYPES
from asp.inference import foreign_saves
from asp.inference.packed_layers import (
    PackedLayer,
    make_packed,
    make_plain,
    packed_weights,
)
from asp.inference.packed_stacks import PackedStack, pack_stack, unpack_stack
from asp.inference.packing import Packing, kernel_view
from asp.layers import fused_path
from asp.layers.candidates import find_candidates
from asp.layers.exclusions import excluded_parameters
from asp.layers.experts import count_experts, stacks_of
from asp.masks.checks import infer_pattern
from asp.state import model_state, runs
from asp.state.mask import Mask
from asp.state.transaction import Transaction
from asp.state.weights import Place, Weight, unwrap

Model = TypeVar("Model", bound=nn.Module)
_GPT2_FORWARD = "transformers.pytorch_utils.Conv1D.forward"


def pack(model: Model) -> Model:
    """For inference: replace the sparse weights by packed ones, in place, so that memory falls.

    The packed layers always run on the sparse kernels, compiled or not. `summary` gives the reason
    for each sparse weight that stays as it was. Returns `model`.

    >>> import asp
    >>> layer = nn.Linear(64, 16)
    >>> _ = asp.prune_model(layer)
    >>> pack(layer)
    PackedLinear(in_features=64, out_features=16, bias=True)
    """
    root = unwrap(model)
    fsdp.refuse_sharded(root, "packed")
    packer, candidates = Packer(root), find_candidates(root, trace=False)
    excluded = excluded_parameters()
    for candidate in candidates:
        if candidate.unprunable is None:
            weight = candidate.weight
            packer.plan(weight, candidate.input_dim, excluded.get(id(weight.tensor)))
    if (error_message := packer.error_message()) is not None:
        raise ValueError(error_message)
    with Transaction(root):
        packer.apply()
    return model


class Packer:
    """Packs a model's weights, all at once or as they arrive. Planning changes nothing."""

    def __init__(self, root: nn.Module, verb: str = "pack") -> None:
        _native.require(verb)
        self._root, self._verb, self._hidden = root, verb, fused_path.read_by_attention(root)
        self._encoders = [
            each for each in root.modules() if isinstance(each, nn.TransformerEncoderLayer)
        ]
        self._rescaled = rescaled_linears(root)
        self._savers = list(filter(foreign_saves.methods_of, root.modules()))
        self._plans: list[tuple[Weight, Packing, PackedWeight]] = []
        self._left: dict[str, str] = {}

    def plan(self, weight: Weight, input_dim: int, exclusion: str | None) -> None:
        """In a float format, if it is sparse."""
        if quantized_dtype(weight.tensor) is None and not _is_sparse(weight, input_dim):
            return
        reason = exclusion or self.unsupported_reason(weight)
        if reason is None and (plan := _plan(weight, self.input_dim(weight))) is not None:
            self.add(weight, *plan)
        else:
            self.leave(weight, reason or "packing would not make it smaller")

    def add(self, weight: Weight, packing: Packing, packed: PackedWeight) -> None:
        self._plans.append((weight, packing, packed))

    def leave(self, weight: Weight, reason: str) -> None:
        self._left[weight.name] = reason
        done = self._verb.removesuffix("e") + "ed"
        runs.note(weight.tensor, runs.OUTPUT, runs.Run(runs.DENSE, f"not {done}: {reason}"))

    def unsupported_reason(self, weight: Weight, looks_up: bool = False) -> str | None:
        """`looks_up` allows an embedding among its layers."""
        tensor = weight.tensor
        if quantized_dtype(tensor) is not None:
            return runs.FOREIGN
        if not _native.has_memory(tensor):
            return f"no kernel for a {type(tensor).__name__} in layout {tensor.layout}"
        if not (tensor.is_cpu or tensor.is_meta) or tensor.dtype not in DTYPES:
            return f"no sparse kernel for {tensor.dtype} on {tensor.device.type}"
        if any(place.module in self._rescaled for place in weight.places):
            return "the model rescales it in place"
        input_dims = {
            None if place.module in self._hidden else _input_dim(place, looks_up)
            for place in weight.places
        }
        if None in input_dims or len(input_dims) > 1:
            return "it is not used by a plain Linear, Conv1D or ungrouped Conv1d or Conv2d alone"
        return None

    @staticmethod
    def input_dim(weight: Weight) -> int:
        """Of a weight without an obstacle."""
        return _input_dim(weight.places[0], looks_up=True) or 0

    @staticmethod
    def experts(weight: Weight) -> int:
        """Likewise. 0 unless it is a stack."""
        module, _, attribute = weight.places[0]
        if isinstance(module, PackedLayer):
            return module.packing.experts
        return count_experts(module, weight.tensor) if attribute in stacks_of(module) else 0

    def apply(self) -> bool:
        """Whether there was anything to pack."""
        plans, self._plans = self._plans, []
        for weight, description, packed in plans:
            values, *others = packed.tensors
            parameter = nn.Parameter(values, weight.tensor.requires_grad)
            model_state.set_mask(weight, None)
            model_state.note_replaced(weight.tensor, by=f"asp.{self._verb}")
            packed = packed._replace(tensors=(parameter, *others))
            for place in {place.module: place for place in weight.places}.values():
                if description.experts and not isinstance(place.module, PackedStack):
                    pack_stack(place, description, packed)
                else:
                    make_packed(place.module, description, packed)
        for encoder in self._encoders if plans else ():
            fused_path.close(encoder)
        for saver in self._savers if plans else ():
            foreign_saves.guard(saver)
        return bool(plans)

    def error_message(self) -> str | None:
        """Why nothing is packed or planned."""
        if self._plans or any(isinstance(each, PackedLayer) for each in self._root.modules()):
            return None
        return self.reasons("no weight is sparse. Call asp.prune_model first.")

    def reasons(self, otherwise: str) -> str:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in list(self._left.items())[:5])
        return (
            f"nothing to {self._verb} in {type(self._root).__name__}:{reasons or ' ' + otherwise}"
        )


def unpack(model: Model) -> Model:
    """Undo `pack` or `quantize`: the layers get their classes, float weights and masks back.

    Returns `model`. What `quantize` rounded stays rounded.
    """
    with Transaction(root := unwrap(model)):
        _unpack(root)
    return model


def _unpack(root: nn.Module) -> None:
    for values in packed_weights(root):
        layers = [place.module for place in values.places if isinstance(place.module, PackedLayer)]
        with torch.inference_mode(False):
            parameter = nn.Parameter(layers[0].dense_weight(), values.tensor.requires_grad)
            mask = layers[0].mask(layers[0].place(values.places[0].module_name).name)
        if isinstance(layers[0], PackedStack):
            places = [unpack_stack(root, each, parameter) for each in values.places]
        else:
            places = [each._replace(attribute="weight") for each in values.places]
            for layer in set(layers):
                make_plain(layer, parameter)
        model_state.set_mask(Weight(parameter, places), mask)
        model_state.note_replaced(values.tensor, by="asp.unpack")
    for module in root.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            fused_path.reopen(module)
        foreign_saves.allow(module)


def require_pattern(mask: Mask, weight: Tensor, action: str) -> None:
    if not mask.follow(weight):
        raise ValueError(
            f"{mask.name!r} has lost its {mask.pattern} pattern. Call asp.apply_masks(model) "
            f"before {action}."
        )


def _is_sparse(weight: Weight, input_dim: int) -> bool:
    mask = model_state.mask_of(weight)
    if nn.parameter.is_lazy(weight.tensor) or weight.tensor.is_meta:
        return False
    if mask is None:
        return infer_pattern(weight.tensor, input_dim) is not None
    require_pattern(mask, weight.tensor, "packing")
    return True


def _input_dim(place: Place, looks_up: bool) -> int | None:
    """None unless the module's forward is one that `PackedLayer` reproduces."""
    module, forward = place.module, type(place.module).forward
    if isinstance(module, PackedLayer):
        return module.input_dim
    if place.attribute in (stacks := stacks_of(module)):  # views follow transformers' own code
        is_known = forward.__module__.startswith("transformers.") and "forward" not in vars(module)
        has_experts = count_experts(module, getattr(module, place.attribute)) > 0
        return stacks[place.attribute] if is_known and has_experts else None
    if (
        place.attribute != "weight"
        or "forward" in vars(module)
        or nn.utils.parametrize.is_parametrized(module)
    ):
        return None
    if f"{forward.__module__}.{forward.__qualname__}" == _GPT2_FORWARD:
        return 0
    if isinstance(module, nn.Embedding):
        return 1 if looks_up and module.max_norm is None else None
    for plain in (nn.Conv1d, nn.Conv2d):
        if isinstance(module, plain) and forward is plain.forward:
            return 1 if module.groups == 1 and convolves_like(module, plain) else None
    return 1 if forward is nn.Linear.forward else None


def _plan(weight: Weight, input_dim: int) -> tuple[Packing, PackedWeight] | None:
    tensor, experts = weight.tensor.detach(), Packer.experts(weight)
    with torch.inference_mode(False):
        packed = table.pack(kernel_view(tensor, input_dim, experts))
        packed = table.FLOAT[packed.format].trimmed(packed)
    if sum(each.nbytes for each in packed.tensors) >= tensor.nbytes:
        return None
    return Packing.of(packed, tensor, input_dim, model_state.mask_of(weight), experts), packed
