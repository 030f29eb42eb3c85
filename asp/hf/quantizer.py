"""The hook by which transformers' own `from_pretrained` opens asp's checkpoints.

Without it that call raises, because a weight's key holds only the kept values, in the wrong shape.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from asp.checkpoint.config import METHOD
from asp.checkpoint.format import BITMASK, INT8_PARTS, NAME, SHAPE, SUFFIXES
from asp.checkpoint.reader import FOREIGN, Checkpoint
from asp.formats import table
from asp.formats.weight import SparseWeight
from asp.hf import loading
from asp.hf.saving import equip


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
                parts = zip(
                    *(input_dict.get(pattern + end, ()) for end in (BITMASK, SHAPE)), strict=True
                )
                # Of a stack of experts, some may be stored dense. Those are not flat.
                expanded[pattern] = [
                    _expand(each, *part)
                    if each.dim() == 1 and (part := next(parts, None))
                    else each
                    for each in tensors
                ]
        return expanded


def _expand(values: Tensor, bits: Tensor, shape: Tensor) -> Tensor:
    weight = SparseWeight(table.BITMASK.name, (values.cpu(), bits.cpu()), tuple(shape.tolist()))
    return table.unpack(weight).to(values.device)


class AspQuantizer(HfQuantizer):
    requires_calibration = True  # it only loads

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.placeholders: list[str] = []  # for the int8 weights that loaded as zeros

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        files = [Path(each) for each in kwargs.get("checkpoint_files") or ()]
        self._checkpoint = None
        if files and all(file.suffix == ".safetensors" for file in files):
            self._checkpoint = Checkpoint(files[0].parent, dict.fromkeys(files, ()))
            if self._checkpoint.format == FOREIGN or self._checkpoint.notes.aliases:
                raise ValueError(f"open {files[0].parent} with asp.hf.SparseAutoModel.")
            compressed = [
                key for key, each in self._checkpoint.tensors.items() if each.is_compressed
            ]
            leaves = {key.rpartition(".")[2] for key in compressed}
            suffixes = SUFFIXES if self._checkpoint.notes.int8 else (BITMASK, SHAPE)
            self.serialized_names = {
                leaf: [leaf, *(leaf + suffix for suffix in suffixes)]
                for leaf in sorted(leaves, key=lambda leaf: (-len(leaf), leaf))
            }

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        checkpoint, self._checkpoint = self._checkpoint, None
        if loading.restore(model, checkpoint, packed=False, with_mask=True) < len(
            self.placeholders
        ):
            raise ValueError(
                "transformers' own from_pretrained cannot offload or rename int8 weights. "
                "Open the checkpoint with asp.hf.SparseAutoModel."
            )
        equip(model, NAME if checkpoint is not None and checkpoint.format == NAME else None)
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
