"""Makes an export look like the model that it was made from, so that libraries can use it.

A *stand-in* has the original's class and config, but no layers: its `forward` calls the export. So
`transformers.pipeline` and sentence-transformers run their own pre- and post-processing around it.
An export's *side files* are those of the model's folder, without the weights.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor, nn
from transformers.utils import ModelOutput

from asp._compat.tensors import tree_map_only
from asp.checkpoint.files import read_json
from asp.checkpoint.metadata import CONFIG
from asp.folders.libraries import TIMM, import_library, library_of
from asp.runtime import archive
from asp.runtime.loading import model_of

_IGNORED_ARGUMENTS = ("use_cache", "return_dict")


class StandIn(nn.Module):
    """The base class of every stand-in."""

    exported: Any  # What `asp.load_exported` returns for the file.
    manifest: dict[str, Any]  # The export's description of its inputs and outputs.
    folder: Path  # A temporary folder with the side files, which lasts as long as this model.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.exported(*args, **kwargs)

    @property
    def max_tokens(self) -> int | None:
        """The longest text that the export accepts, if it has a limit."""
        limit = self.manifest.get("text", {}).get("max_tokens")
        return limit or getattr(self.exported, "max_length", None)  # type: ignore[no-any-return]

    def random_original(self) -> Any:
        """Return a model of the original's architecture, with random dense weights."""
        return import_library(TIMM).create_model(f"local-dir:{self.folder}").eval()

    def extra_repr(self) -> str:
        return repr(self.exported)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "this model runs an export, whose weights are compiled in, so it cannot be saved or "
            "copied. Copy the .pt2 file, or load the checkpoint that was exported."
        )

    # Each of these would produce a model without weights.
    state_dict = save_pretrained = push_to_hub = __getstate__ = _refuse  # type: ignore[assignment]


class _TransformersStandIn(StandIn):
    """Comes before a model class of transformers among the bases of that model's stand-in."""

    def __init__(self, config: Any) -> None:
        transformers.PreTrainedModel.__init__(self, config)  # type: ignore[arg-type]
        # transformers takes a model's device and dtype from its first parameter.
        self._marker = nn.Parameter(torch.empty(0, dtype=config.dtype), requires_grad=False)
        self._export_dtype = config.dtype

    @property
    def tokenizer(self) -> Any:
        return self.exported.tokenizer

    @functools.cached_property
    def processor(self) -> Any:
        """The model's image processor, audio feature extractor or combined processor."""
        auto: Any = transformers.AutoProcessor
        return auto.from_pretrained(self.folder, trust_remote_code=False)

    def random_original(self) -> Any:
        original: Any = type(self).__bases__[1]
        return original(self.config).to(self._export_dtype).eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        names = self.manifest.get("positional", ("input_ids", "attention_mask"))
        given = dict(zip(names[: len(args)], args, strict=True), **kwargs)
        inputs = {
            name: self._for_export(value)
            for name, value in given.items()
            if value is not None and value is not False and name not in _IGNORED_ARGUMENTS
        }
        if (text := self.manifest.get("text")) is None:
            fields = self.exported(**inputs)
        else:
            mask = inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
            # Padding on the left would shift the positions of the tokens.
            is_harmless = mask.all() or (text["skips_padding"] and mask[:, 0].all())
            fields = self.exported(**inputs) if is_harmless else self._run_by_length(inputs)
        # An embedder's graph also pools, but this stands in for its encoder alone.
        fields = dict(fields.get("encoder_output", fields))
        fields.pop("sentence_embedding", None)
        output = ModelOutput(**tree_map_only(Tensor, lambda x: x.to(self._marker.device), fields))
        return output.to_tuple() if kwargs.get("return_dict") is False else output

    def generate(self, inputs: Any = None, *args: Any, **options: Any) -> Any:
        if not hasattr(self.exported, "generate"):
            raise TypeError(
                "this export holds one forward pass. Export with max_length to generate."
            )
        args = args if inputs is None else (inputs, *args)
        return self.exported.generate(*args, **options)

    def _for_export(self, value: Any) -> Any:
        """Convert an input back, in case a library has changed this model's device or dtype."""
        if not isinstance(value, Tensor):
            return value
        return value.to("cpu", self._export_dtype if value.is_floating_point() else None)

    def _run_by_length(self, inputs: dict[str, Tensor]) -> dict[str, Any]:
        """Run each group of equally long rows without its padding, and merge the outputs."""
        mask, groups = inputs["attention_mask"], collections.defaultdict(list)
        for row, is_real in enumerate(mask):
            columns = is_real.nonzero().flatten().tolist() or [0]
            groups[columns[0], columns[-1] + 1].append(row)
        outputs = [
            self.exported(**{name: x[rows, start:end] for name, x in inputs.items()})
            for (start, end), rows in groups.items()
        ]
        order = torch.tensor([row for rows in groups.values() for row in rows]).argsort()

        def merge(name: str, parts: Any) -> Any:
            if isinstance(parts[0], dict):
                return {key: merge(key, [part[key] for part in parts]) for key in parts[0]}
            if isinstance(parts[0], tuple):
                return tuple(merge(name, items) for items in zip(*parts, strict=True))
            if parts[0].dim() > 2 or name in ("start_logits", "end_logits"):  # It has tokens.
                positions = torch.arange(mask.shape[1])
                parts = [
                    part[:, (positions - start).clamp(0, end - start - 1)]
                    for part, (start, end) in zip(parts, groups, strict=True)
                ]
            return torch.cat(parts)[order]

        return dict(merge("", outputs))


def stand_in_for(export: archive.LoadedExport, path: Path) -> Any:
    """Return the stand-in for an export of transformers or timm, or for an embedder's encoder."""
    if CONFIG not in export.side_files:
        raise ValueError(
            f"{path} holds a {export.manifest['model']} without a Hugging Face config. Call it in "
            "Python, through asp.load_exported."
        )
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(archive.as_folder(export.side_files))
        model: Any
        if library_of(folder) == TIMM:
            model, settings = StandIn(), read_json(folder / CONFIG)
            model.pretrained_cfg = settings.get("pretrained_cfg", {})
            model.num_classes = settings.get("num_classes", model.pretrained_cfg.get("num_classes"))
        else:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            model = _stand_in_class(getattr(transformers, config.architectures[0]))(config)
        model.exported, model.manifest, model.folder = model_of(export), export.manifest, folder
        weakref.finalize(model, stack.pop_all().close)
    return model.eval()


@functools.cache
def _stand_in_class(original: Any) -> Any:
    """Return a subclass with the name and the signature of `original`, which libraries inspect."""

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _TransformersStandIn.forward(self, *args, **kwargs)

    members = {"forward": forward, "__module__": original.__module__}
    return type(original.__name__, (_TransformersStandIn, original), members)
