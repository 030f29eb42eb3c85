"""Fill a model from a checkpoint, a tensor at a time, once everything is known to fit."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from asp import _native
from asp._compat.modules import buffers_in, copy_versions
from asp._compat.rescaled_weights import note_unscaled
from asp._progress import progress
from asp.checkpoint.metadata import MaskNote
from asp.checkpoint.quantized import Quantized
from asp.checkpoint.reader import Checkpoint
from asp.checkpoint.restoring import Restorer
from asp.distributed.sharding import is_sharded, own_part
from asp.state.transaction import Transaction, overwrite
from asp.state.weights import Place, Weight, named_modules, plain_key, weights_of

_NAMES_SHOWN = 3


@dataclass(eq=False)
class Source:
    """Where one entry of a `state_dict` comes from."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    origin: Path
    mask: MaskNote | None = None
    kept: Callable[[], Tensor] | None = None  # without it, a mask keeps the non-zeros
    int8: Quantized | None = None


def sources_of(checkpoint: Checkpoint) -> dict[str, Source]:
    masks = checkpoint.notes.masks
    sources = {
        name: Source(
            stored.shape,
            stored.read,
            stored.values.file,
            masks.get(name),
            stored.kept,
            stored if isinstance(stored, Quantized) else None,
        )
        for name, stored in checkpoint.tensors.items()
    }
    return {**sources, **{name: sources[key] for name, key in checkpoint.notes.aliases.items()}}


def load(
    model: nn.Module,
    checkpoint: Checkpoint,
    sources: Mapping[str, Source],
    packed: bool,
    with_mask: bool,
    change: Transaction,
) -> None:
    state, held = model.state_dict(keep_vars=True), tensors_of(model)
    keys = {plain_key(key): key for key in state}
    entries = {name: state[key] for name, key in keys.items()}
    names: dict[int, list[str]] = {}
    computed: list[str] = []  # by hooks or get_extra_state: only `load_state_dict` can set them
    for name, value in entries.items():
        (names.setdefault(id(value), []) if id(value) in held else computed).append(name)
    given = {**sources, **checkpoint.notes.values}
    _require_same_names(model, checkpoint.path, [*names.values(), *zip(computed)], given)
    for name in (name for name in computed if isinstance(entries[name], Tensor)):
        if name in sources and not name.endswith("_extra_state"):
            require_shape(name, sources[name], entries[name])
    plan = [(held.pop(key), _source(group, sources, entries)) for key, group in names.items()]
    for weight in held.values():
        if weight.tensor.is_meta:
            raise ValueError(
                f"{weight.name!r} is on the meta device and in no state_dict, so no checkpoint "
                "can fill it. Give it its values first."
            )
    for weight, _ in plan:
        if is_sharded(weight.tensor) and weight.tensor.is_meta:
            raise ValueError(
                f"{weight.name!r} is sharded on the meta device. Call model.to_empty(device=...) "
                "before loading."
            )
    rest: Any = collections.OrderedDict((keys[name], given[name]) for name in computed)
    copy_versions(state, rest)
    rest.update({name: each.read() for name, each in rest.items() if isinstance(each, Source)})

    def fill() -> None:
        own = [(Weight(weight.tensor, weight.places), source) for weight, source in plan]
        restorer = Restorer(model, [weight for weight, _ in own], checkpoint, packed, with_mask)
        for weight, source in progress(own, "Loading"):
            if not restorer.restore_int8(weight, source.int8):
                _fill(weight, source.read())
                restorer.restore(weight, source.mask, source.kept)
        note_unscaled(model)
        restorer.finish()

    if packed:
        _native.require("pack")
    if computed:
        before = copy.deepcopy({keys[name]: _detached(entries[name]) for name in computed})
        change.on_failure(lambda: model.load_state_dict(before, strict=False))
        model.load_state_dict(rest, strict=False)
    if all(weight.tensor.is_meta for weight, _ in plan):
        fill()  # it overwrites nothing, so an interrupt need not wait for it
    else:
        change.finish(fill)


def _detached(entry: object) -> object:
    return entry.detach() if isinstance(entry, Tensor) else entry


def tensors_of(model: nn.Module) -> dict[int, Weight]:
    """Parameters and buffers, by `id`."""
    held = {id(weight.tensor): weight for weight in weights_of(model)}
    for module_name, module in named_modules(model):
        for attribute, buffer in buffers_in(module).items():
            if buffer is not None:
                place = Place(module, module_name, attribute)
                held.setdefault(id(buffer), Weight(buffer)).places.append(place)
    return held


def replace(weight: Weight, values: Tensor) -> None:
    """Put a new tensor in each of the weight's places."""
    if isinstance(weight.tensor, nn.Parameter):
        can_train = values.is_floating_point() or values.is_complex()
        values = nn.Parameter(values, weight.tensor.requires_grad and can_train)
    for place in weight.places:
        setattr(place.module, place.attribute, values)
    weight.tensor = values


def require_shape(name: str, source: Source, tensor: Tensor) -> None:
    if not nn.parameter.is_lazy(tensor) and source.shape != tensor.shape:
        raise ValueError(
            f"{source.origin}: {name!r} has shape {list(source.shape)}, but in the model it has "
            f"{list(tensor.shape)}."
        )


def _fill(weight: Weight, values: Tensor) -> None:
    tensor: Any = weight.tensor
    if nn.parameter.is_lazy(tensor):
        tensor.materialize(values.shape)
    if not tensor.is_meta:
        overwrite(tensor, own_part(values, tensor))
    elif tensor.is_contiguous():
        replace(weight, values)
    else:
        replace(weight, torch.empty_like(tensor, dtype=values.dtype, device="cpu").copy_(values))


def _source(tied: list[str], sources: Mapping[str, Source], entries: Mapping[str, Any]) -> Source:
    present = [name for name in tied if name in sources]
    for name in present:
        require_shape(name, sources[name], entries[name])
    first = sources[present[0]]
    for name in present[1:]:
        if sources[name] is not first and not torch.equal(sources[name].read(), first.read()):
            raise ValueError(
                f"{first.origin}: {present[0]!r} and {name!r} differ, but the model ties them."
            )
    return first


def _require_same_names(
    model: nn.Module, path: Path, groups: list[Any], given: Mapping[str, object]
) -> None:
    known = {name for group in groups for name in group}
    missing = [group[0] for group in groups if not any(name in given for name in group)]
    unexpected = [name for name in given if name not in known]
    faults = [
        f"{fault} {', '.join(map(repr, names[:_NAMES_SHOWN]))}"
        + (f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else "")
        for fault, names in (("it lacks", missing), ("the model has no", unexpected))
        if names
    ]
    if faults:
        raise ValueError(f"{path} does not fit {type(model).__name__}: {'; '.join(faults)}.")
