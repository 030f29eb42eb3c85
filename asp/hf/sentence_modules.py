"""Runs the modules that sentence-transformers applies after its encoder, such as pooling.

A sentence-transformers folder lists its modules in modules.json. The first is a transformers
encoder, which asp prunes. The remaining modules are called the *head* here. They pass along a dict
of tensors, the *features*. `add_pooling_hook` attaches the head to the encoder for measuring
accuracy. `SentenceModel` does so for an *export*: a file with the model compiled ahead of time.

An *embedder* has a head that pools the tokens into one vector for each text. A *cross-encoder*
reads a pair of texts, and returns a score.
"""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers.utils import ModelOutput

from asp.checkpoint.files import read_optional_json
from asp.folders.components import components_of
from asp.folders.libraries import SENTENCE_TRANSFORMERS, import_library
from asp.folders.side_files import MODULES, SENTENCE_CONFIG


@dataclasses.dataclass
class SentenceOutput(ModelOutput):
    """The output of an exported embedder or cross-encoder. Fields that are None are left out."""

    sentence_embedding: Tensor | None = None  # What `SentenceTransformer.encode` returns.
    last_hidden_state: Tensor | None = None
    logits: Tensor | None = None
    scores: Tensor | None = None  # What `CrossEncoder.predict` returns.
    # The encoder's output, if the head reads more of it than the fields above hold. With it,
    # sentence-transformers can run the head itself.
    encoder_output: dict[str, Any] | None = None


def is_pooled(folder: Path) -> bool:
    """Tell whether the model pools its token embeddings into one sentence embedding."""
    return any(module["type"].endswith(".Pooling") for module in _head_modules(folder))


def add_pooling_hook(encoder: nn.Module, folder: Path) -> RemovableHandle | None:
    """Make `encoder` return the head's sentence embeddings, or the head's scores if it has none.

    No hook is added, and None is returned, if the head does not pool, or if it needs custom Python
    code that came with the model.
    """
    if not is_pooled(folder) or _custom_modules(folder):
        return None
    head = _Head(folder)

    def embed(_: nn.Module, __: object, inputs: dict[str, Any], output: Any) -> dict[str, Tensor]:
        features = head.to(output[0].device, output[0].dtype)(inputs, output)
        name = "sentence_embedding" if "sentence_embedding" in features else "scores"
        return {name: features[name]}

    return encoder.register_forward_hook(embed, with_kwargs=True)


class SentenceModel(nn.Module):
    """An encoder and its head as one module to export.

    Creating one raises a ValueError if the export would not give the same results as the library.
    """

    def __init__(self, encoder: Any, folder: Path) -> None:
        super().__init__()
        if custom := _custom_modules(folder):
            raise ValueError(
                f"{folder} uses the custom module {custom[0]}, and the command never runs a "
                "model's own code. Load the model in Python and pass it to asp.export."
            )
        # asp/exporting/signature.py looks for the name `transformers_model`, to learn which
        # optional inputs the encoder takes.
        self.transformers_model, self.head = encoder, _Head(folder).to(encoder.dtype)
        settings = read_optional_json(folder / SENTENCE_CONFIG)
        # A prompt is a fixed prefix, such as "query: ", that the library adds to each text. Only
        # the library knows which tokens it has, so only the library can leave them out of pooling.
        skips_prompt = not all(getattr(m, "include_prompt", True) for m in self.head.modules())
        self.can_pool = not (skips_prompt and any((settings.get("prompts") or {}).values()))
        # Embeddings are cut to `truncate_dim` values. Only a cross-encoder has an activation.
        self.truncate_dim, self.activation = settings.get("truncate_dim"), None
        if settings.get("model_type") == "CrossEncoder":
            self.activation = _load_activation(settings, encoder.config)
        elif not is_pooled(folder):
            raise ValueError(
                f"{folder} has no Pooling module, and only dense sentence embeddings can be "
                "exported. Use asp.compile on the model in Python."
            )

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> SentenceOutput:
        given = {"attention_mask": attention_mask, "token_type_ids": token_type_ids}
        inputs = {"input_ids": input_ids} | {k: v for k, v in given.items() if v is not None}
        output = self.transformers_model(**inputs)
        features = self.head(inputs, output)
        needed = self.head.fields_read(output)
        if self.activation is None:
            embedding = features["sentence_embedding"][:, : self.truncate_dim]
            extra = None if list(needed) == ["last_hidden_state"] else needed
            return SentenceOutput(
                embedding if self.can_pool else None, output[0], None, None, extra
            )
        scores = self.activation(features["scores"].float()).squeeze(-1)
        extra = needed if len(self.head.steps) else None
        return SentenceOutput(logits=features["scores"], scores=scores, encoder_output=extra)


class _Head(nn.Module):
    """Maps the encoder's inputs and output to the dict of features that the last module returns."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        # `components_of(folder)[0]` holds the encoder's files. It is `folder` or a subfolder.
        settings = read_optional_json(components_of(folder)[0] / "sentence_bert_config.json")
        # The settings say which of the encoder's outputs the head reads, and under which name.
        text = settings.get("modality_config", {}).get("text", {})
        path = text.get("method_output_name") or 0
        # These keys index the encoder's output, one after the other.
        self._output_keys = path if isinstance(path, list) else [path]
        self._feature_name = settings.get("module_output_name", "token_embeddings")
        self.steps = nn.Sequential()
        for module in _head_modules(folder):
            self.steps.append(_import(module["type"]).load(str(folder), subfolder=module["path"]))
        self.requires_grad_(False).eval()

    def fields_read(self, output: Any) -> dict[str, Any]:
        """Return the fields of the encoder's output that `forward` reads."""
        names = (str(self._output_keys[0] or next(iter(output))), "hidden_states")
        return {name: output[name] for name in names if name in output}

    def forward(self, inputs: dict[str, Any], output: Any) -> Any:
        value = output
        for key in self._output_keys:
            value = value[key]
        features = {**inputs, self._feature_name: value}
        if (layers := getattr(output, "hidden_states", None)) is not None:
            features["all_layer_embeddings"] = layers
        return self.steps(features)


def _load_activation(settings: dict[str, Any], config: Any) -> Any:
    """Return the function that `CrossEncoder.predict` applies to the logits.

    Versions of sentence-transformers store the function's name in different places. A name outside
    torch.nn is ignored, so that a model's files cannot make asp import other code.
    """
    names = (
        settings.get("activation_fn"),
        getattr(config, "sentence_transformers", {}).get("activation_fn"),
        getattr(config, "sbert_ce_default_activation_function", None),
    )
    if trusted := [name for name in names if name and name.startswith("torch.nn.")]:
        return _import(trusted[0])()
    return nn.Sigmoid() if config.num_labels == 1 else nn.Identity()


def _import(name: str) -> Any:
    """Import a class by its full dotted name."""
    return import_library(SENTENCE_TRANSFORMERS).util.import_from_string(name)


def _head_modules(folder: Path) -> list[dict[str, str]]:
    """Return the entries of modules.json after the encoder's. Each has a "type" and a "path"."""
    return list(json.loads((folder / MODULES).read_bytes())[1:])


def _custom_modules(folder: Path) -> list[str]:
    """Return the head's classes that come from the model's own code and not from the library."""
    classes = (module["type"] for module in _head_modules(folder))
    return [name for name in classes if not name.startswith("sentence_transformers.")]
