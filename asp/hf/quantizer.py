"""Lets transformers' own `from_pretrained` open asp's checkpoints, through its quantizer plug-ins.

A compressed weight is stored as several tensors. Its own key holds only the values that pruning
kept. Keys with added suffixes hold its shape, and either a bitmask of the kept entries or the other
tensors of a quantized format. Without asp's plug-in, called the *hook* here, transformers would
find values of the wrong shape and raise.

The hook decompresses each weight as it arrives. But transformers cannot run that step on a weight
that it also fuses, splits or renames. A model with such weights is loaded from a temporary,
decompressed copy of the files.
"""

from __future__ import annotations

import tempfile
import weakref
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from asp._compat.transformers import converts_any
from asp.checkpoint.config import QUANT_METHOD
from asp.checkpoint.files import save_fingerprint, weight_map
from asp.checkpoint.loading import load
from asp.checkpoint.metadata import BITMASK, FORMAT_NAME, SHAPE, SUFFIXES
from asp.checkpoint.reader import FOREIGN, Checkpoint
from asp.checkpoint.stored import Stored
from asp.formats import table
from asp.formats.format import PackedWeight
from asp.hf.loading import prepare_transformers_model, restore_state
from asp.hf.saving import attach_save_methods


def register() -> None:
    """Make transformers use this hook for each config.json whose `quant_method` is "asp"."""
    if QUANT_METHOD not in auto.AUTO_QUANTIZER_MAPPING:
        auto.register_quantization_config(QUANT_METHOD)(AspConfig)
        auto.register_quantizer(QUANT_METHOD)(AspQuantizer)


class AspConfig(QuantizationConfigMixin):
    """The "quantization_config" entry of a compressed checkpoint's config.json."""

    dequantize = True  # This makes transformers treat the loaded model as unquantized.

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields, quant_method=QUANT_METHOD)


class AspQuantizer(HfQuantizer):
    """The hook. transformers calls its methods before, during and after loading the weights."""

    requires_calibration = True  # This stops transformers from using the hook to quantize a model.
    is_trainable = True
    placeholder_count = 0  # The quantized weights that `_Decompress` left as zeros, to fill later.

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        """Check the files, and arrange for their weights to be decompressed."""
        files, self._checkpoint = kwargs.get("checkpoint_files"), None
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            return
        # The fingerprint changes if another process saves over the checkpoint during the load.
        self._fingerprint = save_fingerprint(Path(files[0]).parent)
        checkpoint = self._checkpoint = _checkpoint_of([Path(file) for file in files])
        compressed = [key for key, stored in checkpoint.tensors.items() if stored.is_compressed]
        attributes = {key.rpartition(".")[2] for key in compressed}  # Such as "weight".
        # transformers looks for an attribute's name anywhere in a key. That is ambiguous if the
        # name, such as `down_proj`, also occurs in a module's name.
        modules = {key.rpartition(".")[0] for key in checkpoint.tensors}
        is_ambiguous = any(attribute in module for attribute in attributes for module in modules)
        # The hook needs `get_load_operations`, which not every version of transformers has.
        can_hook = hasattr(HfQuantizer, "get_load_operations") and not is_ambiguous
        # Only asp's reader understands the bitmasks of SparseML and compressed-tensors (`FOREIGN`),
        # and the tied weights that asp records in the files' headers (`aliases`).
        needs_reader = checkpoint.format == FOREIGN or checkpoint.notes.aliases
        # `converts_any` tells whether transformers fuses, splits or renames any of these weights.
        if needs_reader or not can_hook or converts_any(model, compressed):
            folder = tempfile.TemporaryDirectory(prefix="asp-expanded-")
            weakref.finalize(model, folder.cleanup)  # Offloaded weights are read from it later.
            # Change transformers' own list in place, so that it reads the copies.
            files[:] = _write_decompressed(checkpoint, Path(folder.name))
            return
        # This tells transformers which stored tensors to pass to `_Decompress` for each attribute.
        suffixes = SUFFIXES if checkpoint.is_quantized else (BITMASK, SHAPE)
        self.serialized_names = {
            attribute: [attribute, *(attribute + suffix for suffix in suffixes)]
            for attribute in sorted(attributes, key=lambda name: (-len(name), name))
        }

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        """Restore pruning masks and quantized weights, and add methods such as `save_compressed`.

        A mask marks the entries that pruning kept, so that training can hold the others at zero.
        """
        checkpoint, self._checkpoint = self._checkpoint, None
        # transformers 5.20 does not compare shapes when a quantizer loads the weights.
        for name, parameter in model.named_parameters():
            if self._shapes.get(name, parameter.shape) != parameter.shape:
                raise ValueError(
                    f"{name!r} is stored as {list(parameter.shape)}, but the model needs "
                    f"{list(self._shapes[name])}. Open the checkpoint with asp.hf.SparseAutoModel."
                )
        if checkpoint is not None and save_fingerprint(checkpoint.path) != self._fingerprint:
            # A save replaced the files meanwhile, so transformers may have read a mix of old and
            # new ones. Load all the weights again with asp's reader. `prepare_transformers_model`
            # matches the stored tensors to the model's parameters.
            load(model, Checkpoint(checkpoint.path), prepare_transformers_model)
        elif restore_state(model, checkpoint) < self.placeholder_count:
            # `restore_state` filled in fewer quantized weights than were loaded as zeros.
            raise ValueError(
                "transformers' own from_pretrained cannot offload or rename quantized weights. "
                "Open the checkpoint with asp.hf.SparseAutoModel."
            )
        is_asp_format = checkpoint is not None and checkpoint.format == FORMAT_NAME
        # The format goes into `model.sparsity_config`, which is None if no format is given.
        attach_save_methods(model, FORMAT_NAME if is_asp_format else None)
        return model

    def get_load_operations(self) -> dict[str, Any]:
        return {"dequantize": _Decompress}

    def is_serializable(self) -> bool:
        return True


class _Decompress(ConversionOps):
    """The loading step that turns a weight's stored tensors into one dense tensor."""

    def __init__(self, quantizer: AspQuantizer) -> None:
        self._quantizer = quantizer

    def __deepcopy__(self, memo: Any) -> _Decompress:
        # transformers copies this step for each weight. All the copies must add to the same
        # quantizer's `placeholder_count`.
        return self

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Replace each weight's stored tensors by one dense tensor.

        `input_dict` and the result both map a key pattern, such as "weight", to a list of tensors.
        """
        dense = {pattern: v for pattern, v in input_dict.items() if not pattern.endswith(SUFFIXES)}
        for pattern, tensors in dense.items():
            bitmasks, shapes = (input_dict.get(pattern + suffix) for suffix in (BITMASK, SHAPE))
            if bitmasks and shapes:
                dense[pattern] = list(map(_unpack_bitmask, tensors, bitmasks, shapes))
            elif shapes:
                # A quantized weight needs another class of layer, which this step cannot provide.
                # So it loads as zeros, and `restore_state` fills it in afterwards.
                pairs = zip(tensors, shapes, strict=True)
                dense[pattern] = [tensor.new_zeros(shape.tolist()) for tensor, shape in pairs]
                self._quantizer.placeholder_count += len(tensors)
        return dense


def _unpack_bitmask(values: Tensor, bits: Tensor, shape: Tensor) -> Tensor:
    """Return a tensor of `shape` with `values` where `bits` are set, and zeros elsewhere."""
    weight = PackedWeight(table.BITMASK.name, (values.cpu(), bits.cpu()), tuple(shape.tolist()))
    return table.unpack(weight).to(values.device)


def _checkpoint_of(files: list[Path]) -> Checkpoint:
    """Open the checkpoint that has these shards. The folder may also hold an fp16 variant."""
    folder = files[0].parent
    indexes = sorted(folder.glob("*.index*.json")) if len(files) > 1 else []
    matching = (index for index in indexes if files[0].name in weight_map(index).values())
    return Checkpoint(folder, next(matching, files[0]))


def _write_decompressed(checkpoint: Checkpoint, folder: Path) -> list[str]:
    """Write dense copies of the shards into `folder`, and return their paths.

    The copies keep the shards' file names, because transformers has already read the index.
    """
    shards: dict[str, dict[str, Stored]] = {}
    for key, stored in checkpoint.with_aliases().items():
        # Group the tensors by the file that holds them. A tied tensor is listed under each key.
        shards.setdefault(str(folder / stored.values.file.name), {})[key] = stored
    for file, shard in shards.items():
        try:
            save_file({key: stored.read() for key, stored in shard.items()}, file, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(
                f"cannot decompress {checkpoint.path} into {folder}: {error}. Set TMPDIR to a "
                "folder with more room, or use asp.hf.SparseAutoModel, which needs no copy."
            ) from error
    return list(shards)
