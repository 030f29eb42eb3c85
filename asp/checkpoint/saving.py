"""Write a model's state."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from asp._compat.rescaled_weights import rescaled_linears
from asp._progress import progress
from asp.checkpoint.config import describing, is_diffusers, is_timm
from asp.checkpoint.files import write_json
from asp.checkpoint.metadata import CONFIG, MaskNote
from asp.checkpoint.staging import staged
from asp.checkpoint.writer import Writer
from asp.checkpoint.zero_counts import ZeroCounts
from asp.distributed import sharding
from asp.formats import bitmask
from asp.inference.packed_layers import PackedLayer, packed_weights
from asp.inference.packed_state import PACKED_KEYS
from asp.inference.read_only import ReadOnly
from asp.layers.exclusions import exclusions_by_name
from asp.state import model_state
from asp.state.mask import Mask
from asp.state.weights import plain_state


class Snapshot:
    """A model's `state_dict` as if it were not packed, and the masks of those tensors."""

    def __init__(self, model: nn.Module) -> None:
        self.state = plain_state(model)
        self.exclusions = exclusions_by_name(model)
        self._masks: dict[Hashable, Mask | PackedLayer] = {
            identity(weight.tensor): mask for weight, mask in model_state.masked_weights(model)
        }
        for weight in packed_weights(model):
            self._unpack(cast(PackedLayer, weight.places[0].module), weight.tensor)
        for linear, factor in rescaled_linears(model).items():
            if factor != 1:  # a loaded RWKV divides it again
                self._scale(cast(Tensor, linear.weight), factor)

    def save(self, write: Callable[[], object]) -> None:
        """Call `write`; for a sharded model, on the first rank and with whole tensors."""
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
            failure = sharding.from_first_rank(failure, shard)  # the others wait here
        if failure is not None:
            raise RuntimeError(f"the first rank could not save ({failure})")

    def _gather(self, keeps: bool) -> None:
        shards = {id(each): each for each in self.state.values() if sharding.is_sharded(each)}
        for shard in shards.values():
            if shard.is_meta:
                continue  # for `read` to report
            mask = self._masks.pop(identity(shard), None)
            if isinstance(mask, Mask):
                values, mask = mask.gathered(shard)
            else:
                values = sharding.whole(shard)
            if keeps:
                values = values.cpu()
                self.state.update({key: values for key, e in self.state.items() if e is shard})
                if isinstance(mask, Mask):
                    mask.kept = mask.kept.cpu()
                    self._masks[identity(values)] = mask

    def _unpack(self, layer: PackedLayer, values: Tensor) -> None:
        dense = layer.weight  # unpacked only when it is read
        for key in [key for key, each in self.state.items() if each is values]:
            self.state[key] = dense
            for suffix in PACKED_KEYS:
                self.state.pop(key + suffix.removeprefix("weight"), None)
        self._masks[identity(dense)] = layer

    def _scale(self, weight: Tensor, factor: int) -> None:
        scaled = weight.detach() * factor
        self.state.update({key: scaled for key, each in self.state.items() if each is weight})
        if identity(weight) in self._masks:
            self._masks[identity(scaled)] = self._masks[identity(weight)]

    @staticmethod
    def values(tensor: Tensor) -> Tensor:
        return tensor.make() if isinstance(tensor, ReadOnly) else tensor.detach()

    def read(self, name: str, tensor: Tensor) -> tuple[Tensor, Mask | None]:
        """The values of one of the state's tensors, and its mask if it still fits."""
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(
                f"{name!r} has no values: it is lazy, offloaded or on the meta device. "
                "Give it values before saving."
            )
        mask = self._masks.get(identity(tensor))
        tensor = self.values(tensor)
        if isinstance(mask, PackedLayer):
            return tensor, mask.mask(name)
        if mask is not None:
            tensor, mask = mask.gathered(tensor)
            if mask.warn_if_lost(tensor, "is saved as it is, with no mask"):
                mask = None
            elif mask.is_dense and mask.target is not None:
                warnings.warn(
                    f"{name!r} was prepared for {mask.target}, and is saved unpruned. For an "
                    "average of weights, call asp.apply_masks(ema, source=model) first.",
                    stacklevel=2,
                )
        return tensor, mask

    def is_masked(self, tensor: Tensor) -> bool:
        return identity(tensor) in self._masks

    def quantized_layer(self, tensor: Tensor) -> PackedLayer | None:
        layer = self._masks.get(identity(tensor))
        return layer if isinstance(layer, PackedLayer) and layer.is_quantized else None

    def write(
        self, entries: Mapping[str, Any], writer: Writer, zero_counts: ZeroCounts | None
    ) -> None:
        """`entries` are the state's own, under any names. Tied ones are stored once."""
        first_names: dict[Hashable, str] = {}
        for name, value in progress(entries.items(), "Saving"):
            if not isinstance(value, Tensor):
                writer.notes.values[name] = _as_json(name, value)
            elif (first := first_names.setdefault(identity(value), name)) != name:
                writer.notes.aliases[name] = first
            else:
                tensor, mask = self.read(name, value)
                if (layer := self.quantized_layer(value)) is not None:
                    packing = replace(layer.packing, pattern=mask.pattern if mask else None)
                    writer.add_int8(name, packing, layer.readable_weight())
                elif mask is None:
                    writer.add(name, tensor)
                else:
                    note = MaskNote(mask.pattern, mask.input_dim)
                    writer.add(name, tensor, note, bitmask.of_mask(mask.kept))
                if zero_counts is not None:
                    zero_counts.add(tensor)


def save_module(
    snapshot: Snapshot,
    folder: Path,
    shard_bytes: int,
    config: dict[str, Any],
    add_files: Callable[[Path], None] = lambda stage: None,
) -> None:
    """Under its own keys. A `config` of timm or diffusers is written too, with the sparsity."""
    is_described = is_timm(config) or is_diffusers(config)

    def write() -> None:
        with staged(folder) as stage:
            writer = Writer(stage, shard_bytes, compresses=True, config=config)
            zero_counts = ZeroCounts() if is_described else None
            snapshot.write(snapshot.state, writer, zero_counts)
            writer.notes.exclusions = snapshot.exclusions
            writer.finish()
            if zero_counts is not None:
                write_json(stage / CONFIG, describing(config, zero_counts, writer.needs_asp))
            add_files(stage)

    snapshot.save(write)


def identity(tensor: Tensor) -> Hashable:
    """Equal for two tensors that are the same view of the same memory."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    if not is_plain or tensor.is_meta or tensor.numel() == 0:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _as_json(name: str, value: object) -> object:
    try:
        if json.loads(json.dumps(value)) == value:
            return value
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"{name!r} is a {type(value).__name__} that JSON cannot hold exactly, and asp never "
        "pickles. Return a tensor or plain lists, dicts, strings and numbers from get_extra_state."
    )
