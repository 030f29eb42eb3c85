"""The hook by which transformers' own `from_pretrained` opens asp's checkpoints.

Without it that call raises, because a weight's key holds only the kept values, in the wrong shape.
The hook expands each weight as it arrives. transformers allows no such step before one that fuses,
splits or renames weights, so for those models it is given an expanded copy of the files.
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

from asp._api.checkpoints import load_compressed
from asp._compat.transformers import converts_any
from asp.checkpoint.config import METHOD
from asp.checkpoint.files import stamp_of, weight_map
from asp.checkpoint.metadata import BITMASK, INT8_PARTS, NAME, SHAPE, SUFFIXES
from asp.checkpoint.reader import FOREIGN, Checkpoint
from asp.checkpoint.stored import Stored
from asp.formats import table
from asp.formats.format import PackedWeight
from asp.hf import loading
from asp.hf.saving import attach_save_methods


class AspConfig(QuantizationConfigMixin):
    dequantize = True  # so that the loaded model is a plain one

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields, quant_method=METHOD)


class _Expand(ConversionOps):
    def __init__(self, quantizer: AspQuantizer) -> None:
        self._placeholders = quantizer.placeholders

    def __deepcopy__(self, memo: Any) -> _Expand:
        return self  # transformers copies it for each weight, and all must count in one list

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        expanded = {}
        for pattern, tensors in input_dict.items():
            if input_dict.get(pattern + INT8_PARTS["codes"]):  # read once the model is whole
                shapes = zip(tensors, input_dict[pattern + SHAPE], strict=True)
                expanded[pattern] = [each.new_zeros(shape.tolist()) for each, shape in shapes]
                self._placeholders.extend([pattern] * len(tensors))
            elif not pattern.endswith(SUFFIXES):
                bits, sizes = (input_dict.get(pattern + end, ()) for end in (BITMASK, SHAPE))
                expanded[pattern] = list(map(_expand, tensors, bits, sizes)) if bits else tensors
        return expanded


def _expand(values: Tensor, bits: Tensor, shape: Tensor) -> Tensor:
    weight = PackedWeight(table.BITMASK.name, (values.cpu(), bits.cpu()), tuple(shape.tolist()))
    return table.unpack(weight).to(values.device)


def _checkpoint_of(files: list[Path]) -> Checkpoint:
    folder = files[0].parent
    indexes = (each for each in sorted(folder.glob("*.index*.json")) if len(files) > 1)
    own = (each for each in indexes if files[0].name in weight_map(each).values())
    return Checkpoint(folder, next(own, files[0]))


def _expanded_files(checkpoint: Checkpoint, folder: Path) -> list[str]:
    """Under the same names, which transformers has taken from the index."""
    shards: dict[str, dict[str, Stored]] = {}
    for key, stored in checkpoint.with_aliases().items():
        shards.setdefault(str(folder / stored.values.file.name), {})[key] = stored
    for file, own in shards.items():
        try:
            save_file({key: each.read() for key, each in own.items()}, file, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(
                f"cannot expand {checkpoint.path} into {folder}: {error}. Set TMPDIR to a folder "
                "with more room, or open it with asp.hf.SparseAutoModel, which needs none."
            ) from error
    return list(shards)


class AspQuantizer(HfQuantizer):
    requires_calibration = True  # it only loads

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.placeholders: list[str] = []  # for the int8 weights that loaded as zeros

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        files, self._checkpoint = kwargs.get("checkpoint_files"), None
        self._shapes = {name: each.shape for name, each in model.named_parameters()}
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            return
        self._stamp = stamp_of(Path(files[0]).parent)
        checkpoint = self._checkpoint = _checkpoint_of([Path(each) for each in files])
        compressed = [key for key, each in checkpoint.tensors.items() if each.is_compressed]
        leaves = {key.rpartition(".")[2] for key in compressed}
        can_expand = checkpoint.format != FOREIGN and hasattr(HfQuantizer, "get_load_operations")
        # transformers looks for a leaf anywhere in a key, and `down_proj` may name a module too.
        can_expand &= not any(
            leaf in key.rpartition(".")[0] for leaf in leaves for key in checkpoint.tensors
        )
        if checkpoint.notes.aliases or not can_expand or converts_any(model, compressed):
            folder = tempfile.TemporaryDirectory(prefix="asp-expanded-")
            weakref.finalize(model, folder.cleanup)  # offloaded weights are read from it later
            files[:] = _expanded_files(checkpoint, Path(folder.name))
            return
        suffixes = SUFFIXES if checkpoint.notes.int8 else (BITMASK, SHAPE)
        self.serialized_names = {
            leaf: [leaf, *(leaf + suffix for suffix in suffixes)]
            for leaf in sorted(leaves, key=lambda leaf: (-len(leaf), leaf))
        }

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        checkpoint, self._checkpoint = self._checkpoint, None
        # transformers 5.20 compares no shapes when a quantizer loads.
        for name, each in model.named_parameters():
            if self._shapes.get(name, each.shape) != each.shape:
                raise ValueError(
                    f"{name!r} is stored as {list(each.shape)}, and the model needs "
                    f"{list(self._shapes[name])}. Open the checkpoint with asp.hf.SparseAutoModel."
                )
        if checkpoint is not None and stamp_of(checkpoint.path) != self._stamp:
            load_compressed(model, checkpoint.path)  # transformers may have read a later save
        elif loading.restore(model, checkpoint, packed=False, with_mask=True) < len(
            self.placeholders
        ):
            raise ValueError(
                "transformers' own from_pretrained cannot offload or rename int8 weights. "
                "Open the checkpoint with asp.hf.SparseAutoModel."
            )
        attach_save_methods(
            model, NAME if checkpoint is not None and checkpoint.format == NAME else None
        )
        return model

    def get_load_operations(self) -> dict[str, Any]:
        return {"dequantize": _Expand}

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


def register() -> None:
    if METHOD not in auto.AUTO_QUANTIZER_MAPPING:
        auto.register_quantization_config(METHOD)(AspConfig)
        auto.register_quantizer(METHOD)(AspQuantizer)
