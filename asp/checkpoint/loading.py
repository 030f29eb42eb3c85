"""Loads a checkpoint into an existing model, one tensor at a time.

All names and shapes are checked first, so a checkpoint that does not fit changes nothing.

A `Stored` is a tensor in the checkpoint, which is read on demand. A `Weight` is a parameter or
buffer of the model, together with its *slots*: the module attributes that hold it, of which a tied
weight has several. To *pack* a weight is to replace it by the compact form that asp's kernels read.
"""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from asp import _native
from asp._compat.modules import buffers_in, copy_versions
from asp._compat.rescaled_weights import mark_unscaled
from asp._progress import progress
from asp._text import first_few
from asp.checkpoint.reader import Checkpoint
from asp.checkpoint.restoring import Restorer
from asp.checkpoint.stored import Stored
from asp.distributed.sharding import is_sharded, shard_like
from asp.state.transaction import Transaction, overwrite
from asp.state.weights import Weight, WeightSlot, named_modules, unwrapped_key, weights_of


def load(
    model: nn.Module,
    checkpoint: Checkpoint,
    prepare: Callable[[Any, Checkpoint], Mapping[str, Stored]],
    *,
    packed: bool = False,
    with_mask: bool = True,
) -> None:
    """Load the checkpoint into the model.

    Args:
        model: An unpacked model, without wrappers such as DDP's.
        checkpoint: The open checkpoint.
        prepare: Takes the model and the checkpoint, and returns the stored tensors, keyed by their
            names in the model. It may change the model, which is undone if loading fails.
        packed: Pack each sparse weight as soon as it is loaded.
        with_mask: Restore the pruning masks that the checkpoint holds.
    """
    if packed:
        _native.require("pack")  # Raises if asp's C++ extension, which packing needs, is missing.
    # If the block raises, the transaction undoes changes to the model's modules and attributes.
    with torch.device("cpu"), torch.inference_mode(False), Transaction(model) as transaction:
        sources = prepare(model, checkpoint)
        state = model.state_dict(keep_vars=True)
        pairs, computed = _match(model, state, sources, checkpoint)
        if computed:  # These `state_dict` entries are neither parameters nor buffers.
            _load_computed(model, state, computed, transaction)

        def fill() -> None:
            # After Ctrl-C, `transaction.finish` below runs this function again. It changes the
            # `Weight` objects, so each run works on copies of them.
            todo = {Weight(weight.tensor, weight.slots): stored for weight, stored in pairs}
            # The restorer gives each weight its mask or quantized form, and packs it if requested.
            # `restore_quantized` returns False if the weight must be loaded as floats instead.
            restorer = Restorer(model, todo, checkpoint, packed, with_mask)
            for weight, stored in progress(todo.items(), "Loading"):
                if not restorer.restore_quantized(weight, stored):
                    _set_values(weight, stored.read())
                    # `stored.mask` gives the pattern, and `stored.kept` reads the boolean mask.
                    restorer.restore_mask(weight, stored.mask, stored.kept)
            # transformers' RWKV model divides some weights in place for inference, and keeps a flag
            # for that. The loaded values are undivided, so clear the flag.
            mark_unscaled(model)
            restorer.warn_about_skipped_weights()

        if all(weight.tensor.is_meta for weight, _ in pairs):
            fill()  # No values are overwritten, so an interrupt can take effect at once.
        else:
            # Overwritten values cannot be restored. If `fill` is interrupted, `finish` therefore
            # runs it again to its end, so that the model is not left half loaded.
            transaction.finish(fill)


def parameters_and_buffers(model: nn.Module) -> dict[int, Weight]:
    """Return each parameter and buffer with the attributes that hold it, by the tensor's `id`."""
    weights = {id(weight.tensor): weight for weight in weights_of(model)}
    for module_name, module in named_modules(model):
        for attribute, buffer in buffers_in(module).items():
            if buffer is not None:
                slot = WeightSlot(module, module_name, attribute)
                weights.setdefault(id(buffer), Weight(buffer)).slots.append(slot)
    return weights


def replace_tensor(weight: Weight, values: Tensor) -> None:
    """Put a new tensor into every module attribute that holds the weight."""
    if isinstance(weight.tensor, nn.Parameter):
        can_train = values.is_floating_point() or values.is_complex()
        values = nn.Parameter(values, weight.tensor.requires_grad and can_train)
    for slot in weight.slots:
        setattr(slot.module, slot.attribute, values)
    weight.tensor = values


def require_shapes(sources: Mapping[str, Stored], state: Mapping[str, Any]) -> None:
    """Raise unless each stored tensor has the shape of the `state_dict` entry of that name."""
    for name in filter(sources.__contains__, state):
        stored, tensor = sources[name], state[name]
        # A module's extra state and a lazy parameter take whichever shape they are given.
        is_fixed = not name.endswith("_extra_state") and not nn.parameter.is_lazy(tensor)
        if isinstance(tensor, Tensor) and is_fixed and stored.shape != tensor.shape:
            raise ValueError(
                f"{stored.values.file}: {name!r} has shape {list(stored.shape)}, but in the model "
                f"it has {list(tensor.shape)}."
            )


def _match(
    model: nn.Module, state: dict[str, Any], sources: Mapping[str, Stored], checkpoint: Checkpoint
) -> tuple[list[tuple[Weight, Stored]], dict[str, Any]]:
    """Find what to load for each entry of the model's `state_dict`, or raise if anything differs.

    Returns:
        Each parameter and buffer with its stored tensor, and the stored value for each *computed*
        key. A computed key comes from a `state_dict` hook or from `get_extra_state`.
    """
    weights = parameters_and_buffers(model)
    tied_names: dict[int, list[str]] = {}  # All names of each parameter and buffer, by its `id`.
    # `unwrapped_key` drops the levels that wrappers such as `torch.compile` add to a key.
    computed: dict[str, str] = {}
    for key, value in state.items():
        if id(value) in weights:
            tied_names.setdefault(id(value), []).append(unwrapped_key(key))
        else:
            computed[key] = unwrapped_key(key)
    # `notes.values` holds the saved entries that are not tensors.
    available = {**sources, **checkpoint.notes.values}
    # The checkpoint needs only one name from each group, since tied weights are stored once.
    groups = [*tied_names.values(), *([name] for name in computed.values())]
    _require_same_names(model, checkpoint.path, groups, available)
    require_shapes(sources, {unwrapped_key(key): value for key, value in state.items()})
    for tensor_id, weight in weights.items():
        if weight.tensor.is_meta and tensor_id not in tied_names:
            raise ValueError(
                f"{weight.name!r} is on the meta device and is not in the model's state_dict, so "
                "no checkpoint can fill it. Give it its values first."
            )
        if weight.tensor.is_meta and is_sharded(weight.tensor):
            raise ValueError(
                f"{weight.name!r} is sharded on the meta device. Call model.to_empty(device=...) "
                "before loading."
            )
    pairs = [(weights[key], _tied_source(names, sources)) for key, names in tied_names.items()]
    return pairs, {key: available[name] for key, name in computed.items()}


def _load_computed(
    model: nn.Module, state: dict[str, Any], computed: dict[str, Any], transaction: Transaction
) -> None:
    """Load the entries that are not parameters or buffers. Only `load_state_dict` can set them."""
    new = collections.OrderedDict(
        (key, value.read() if isinstance(value, Stored) else value)
        for key, value in computed.items()
    )
    copy_versions(state, new)  # `load_state_dict` reads each module's version from the dict.
    old = {key: state[key].detach() if torch.is_tensor(state[key]) else state[key] for key in new}
    old = copy.deepcopy(old)
    transaction.on_failure(lambda: model.load_state_dict(old, strict=False))
    model.load_state_dict(new, strict=False)


def _set_values(weight: Weight, values: Tensor) -> None:
    """Copy the values into the weight. A meta tensor is replaced, and keeps its memory format."""
    tensor: Any = weight.tensor
    if nn.parameter.is_lazy(tensor):
        tensor.materialize(values.shape)
    if not tensor.is_meta:
        # If the weight is a DTensor, `shard_like` takes this rank's shard of the values.
        return overwrite(tensor, shard_like(values, tensor))
    if not tensor.is_contiguous():
        values = torch.empty_like(tensor, dtype=values.dtype, device="cpu").copy_(values)
    replace_tensor(weight, values)


def _tied_source(names: Sequence[str], sources: Mapping[str, Stored]) -> Stored:
    """Return the stored tensor for a weight's tied names. Raise if two stored copies differ."""
    first_name, *other_names = (name for name in names if name in sources)
    first = sources[first_name]
    for name in other_names:
        if sources[name] is not first and not torch.equal(sources[name].read(), first.read()):
            raise ValueError(
                f"{first.values.file}: {first_name!r} and {name!r} differ, but the model ties them."
            )
    return first


def _require_same_names(
    model: nn.Module, path: Path, groups: list[list[str]], available: Collection[str]
) -> None:
    """Raise unless the checkpoint has a name from each group of tied names, and no other names."""
    known = {name for group in groups for name in group}
    missing = [group[0] for group in groups if not any(name in available for name in group)]
    unexpected = [name for name in available if name not in known]
    faults = {"it lacks": missing, "the model has no": unexpected}
    if problems := [f"{fault} {first_few(names)}" for fault, names in faults.items() if names]:
        raise ValueError(f"{path} does not fit {type(model).__name__}: {'; '.join(problems)}.")
