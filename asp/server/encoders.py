"""The routes for embedders, rerankers, classifiers and taggers.

The model's own library does all the pre- and post-processing. `encoder_routes` picks the
handlers that suit a model.
"""

from __future__ import annotations

import base64
import uuid
from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import transformers
from pydantic import BeforeValidator, Field, PositiveInt
from starlette.requests import Request
from starlette.responses import Response

from asp._compat.language_models import max_positions
from asp.hf.libraries import open_export
from asp.runtime.archive import LoadedExport
from asp.server.encoder_batches import (
    MAX_STEP_INPUTS,
    UNLIMITED_LENGTH,
    Answer,
    EncoderQueue,
    Input,
)
from asp.server.protocol import ONE_OR_MORE, ApiError, Body, Fields, Text, json_response, read_body
from asp.server.settings import MAX_INPUTS

_INPUT_COUNT = Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)
_WINDOW_OVERLAP = 0.25  # A tagger reads a long text in windows that share this much.


def encoder_routes(export: LoadedExport, path: Path, name: str, thread: Executor) -> dict[str, Any]:
    """Return the handlers that suit the export, by their paths."""
    if "tokenizer_config.json" not in export.side_files:
        raise ValueError(
            f"asp serve runs text models, and {path} holds no tokenizer. Make the file with "
            "`asp export`, or pass tokenizer= to asp.export."
        )
    model = open_export(export, path)
    kind = type(model).__name__
    if kind == "SentenceTransformer":
        return {"/v1/embeddings": _Embedder(model, name, thread).embed}
    is_classifier = kind.endswith("ForSequenceClassification")
    if is_classifier or kind.endswith("ForTokenClassification"):
        if not (is_classifier and model.config.num_labels == 1):
            return {"/v1/classify": _Classifier(model, name, thread).classify}
        model = open_export(export, path, ranks=True)
    elif kind != "CrossEncoder":
        raise ValueError(
            "asp serve runs sentence-transformers embedders, rerankers, classifiers, taggers and "
            f"causal language models, but {path} holds a {kind}. Open it with asp.hf.load_model."
        )
    if model.num_labels > 1:  # It classifies pairs, as an entailment model does.
        return {"/v1/classify": _CrossEncoder(model, name, thread).classify}
    routes = dict.fromkeys(("/v1/rerank", "/v2/rerank"), _CrossEncoder(model, name, thread).rerank)
    if is_classifier:  # A model with one output may also score single texts.
        routes["/v1/classify"] = _Classifier(model.transformers_model, name, thread).classify
    return routes


def _usage(answers: list[Answer]) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(x.tokens for x in answers))


def _list_response(items: Iterable[dict[str, Any]], answers: list[Answer], name: str) -> Response:
    data = [{"index": index, **item} for index, item in enumerate(items)]
    return json_response({"object": "list", "data": data, "model": name, "usage": _usage(answers)})


def _count_tokens(tokenizer: Any, inputs: list[Input], truncation: bool = True) -> list[int]:
    texts = [parts if len(parts) > 1 else parts[0] for parts in inputs]
    return list(map(len, tokenizer(texts, truncation=truncation, verbose=False)["input_ids"]))


class _EmbeddingsBody(Body):
    input: Annotated[list[Text], _INPUT_COUNT, ONE_OR_MORE]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None  # As in sentence-transformers, such as "query".


@dataclass(frozen=True)
class _Encode:
    """Embeds a batch. Instances with the same prompt are equal, so their requests share batches."""

    model: Any
    prompt_name: str | None

    def __call__(self, inputs: list[Input]) -> list[Answer]:
        texts, options = [text for (text,) in inputs], {"prompt_name": self.prompt_name}
        # With `output_value=None`, each result is a dict of all the model's features.
        results = self.model.encode(
            texts, **options, batch_size=MAX_STEP_INPUTS, output_value=None, show_progress_bar=False
        )
        return [
            Answer(
                x["sentence_embedding"].float().numpy(), x["attention_mask"].numpy().sum().item()
            )
            for x in results
        ]


class _Embedder:
    def __init__(self, model: Any, name: str, thread: Executor) -> None:
        self._model, self._name, self._queue = model, name, EncoderQueue(model.tokenizer, thread)
        self._dimensions = len(_Encode(model, None)([("A text.",)])[0].value)

    async def embed(self, request: Request) -> Response:
        body, prompts = await read_body(request, _EmbeddingsBody), self._model.prompts
        if body.prompt_name is not None and body.prompt_name not in prompts:
            raise ApiError(400, f"prompt_name must be one of {list(prompts)}.", "prompt_name")
        if (body.dimensions or 0) > self._dimensions:
            raise ApiError(400, f"dimensions must be at most {self._dimensions}.", "dimensions")
        inputs: list[Input] = [(text,) for text in body.input]
        answers = await self._queue.answer(request, inputs, _Encode(self._model, body.prompt_name))
        items = ({"object": "embedding", "embedding": _formatted(x.value, body)} for x in answers)
        return _list_response(items, answers, self._name)


def _formatted(vector: Any, body: _EmbeddingsBody) -> Any:
    if body.dimensions is not None:
        # As in OpenAI's API, a normalized vector is normalized again once it is shortened.
        is_normalized, vector = abs(np.linalg.norm(vector) - 1) < 1e-2, vector[: body.dimensions]
        vector = vector / (np.linalg.norm(vector) or 1) if is_normalized else vector
    if body.encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return vector.tolist()


class _Text(Fields):
    text: str


class _Pair(_Text):
    text_pair: str | None = None


_AS_OBJECT = BeforeValidator(lambda value: {"text": value} if isinstance(value, str) else value)


class _RerankBody(Body):
    query: str
    documents: Annotated[list[Annotated[_Text, _AS_OBJECT]], _INPUT_COUNT]
    top_n: PositiveInt | None = None
    return_documents: bool = False


class _ClassifyBody(Body):
    input: Annotated[list[Annotated[_Pair, _AS_OBJECT]], _INPUT_COUNT, ONE_OR_MORE]

    def inputs(self) -> list[Input]:
        return [(x.text,) if x.text_pair is None else (x.text, x.text_pair) for x in self.input]


def _classified(scores: dict[str, float]) -> dict[str, Any]:
    label = max(scores, key=scores.__getitem__)
    return {"label": label, "score": scores[label], "scores": scores}


class _CrossEncoder:
    def __init__(self, model: Any, name: str, thread: Executor) -> None:
        self._model, self._name, self._queue = model, name, EncoderQueue(model.tokenizer, thread)

    async def rerank(self, request: Request) -> Response:
        body = await read_body(request, _RerankBody)
        pairs: list[Input] = [(body.query, document.text) for document in body.documents]
        answers = await self._queue.answer(request, pairs, self._score)
        results = []
        for index in sorted(range(len(pairs)), key=lambda i: -answers[i].value)[: body.top_n]:
            results.append({"index": index, "relevance_score": answers[index].value})
            if body.return_documents:
                results[-1]["document"] = {"text": body.documents[index].text}
        content = {"id": uuid.uuid4().hex, "model": self._name, "results": results}
        return json_response({**content, "usage": _usage(answers)})

    async def classify(self, request: Request) -> Response:
        pairs = (await read_body(request, _ClassifyBody)).inputs()
        if any(len(parts) == 1 for parts in pairs):
            raise ApiError(400, "this model reads pairs, so each input needs a text_pair.", "input")
        answers = await self._queue.answer(request, pairs, self._score)
        labels = self._model.config.id2label
        scores = ({labels.get(i, f"LABEL_{i}"): x for i, x in enumerate(y.value)} for y in answers)
        return _list_response(map(_classified, scores), answers, self._name)

    def _score(self, pairs: list[Input]) -> list[Answer]:
        options = {"batch_size": MAX_STEP_INPUTS, "apply_softmax": self._model.num_labels > 1}
        scores = self._model.predict(pairs, **options, show_progress_bar=False)
        return list(map(Answer, scores.tolist(), _count_tokens(self._model.tokenizer, pairs)))


class _Classifier:
    """Runs a transformers pipeline for text classification or for tagging."""

    def __init__(self, model: Any, name: str, thread: Executor) -> None:
        self._name, self._tokenizer = name, model.tokenizer
        self._is_tagger = type(model).__name__.endswith("ForTokenClassification")
        limits = (model.max_tokens, max_positions(model), self._tokenizer.model_max_length)
        self._tokenizer.model_max_length = window = min(filter(None, limits))
        options: dict[str, Any] = {"top_k": None, "truncation": True}
        if self._is_tagger:
            stride = (
                int(min(window, UNLIMITED_LENGTH) * _WINDOW_OVERLAP)
                if self._tokenizer.is_fast
                else None
            )
            options = {"aggregation_strategy": "simple", "stride": stride}
        task: Any = "token-classification" if self._is_tagger else "text-classification"
        batch_size = 1 if self._tokenizer.pad_token is None else MAX_STEP_INPUTS
        self._pipeline = transformers.pipeline(
            task, model, tokenizer=self._tokenizer, device="cpu", batch_size=batch_size, **options
        )
        self._queue = EncoderQueue(self._tokenizer, thread)

    async def classify(self, request: Request) -> Response:
        inputs = (await read_body(request, _ClassifyBody)).inputs()
        if self._is_tagger and any(len(parts) > 1 for parts in inputs):
            raise ApiError(400, "a tagger reads single texts, so it takes no text_pair.", "input")
        compute = self._tag if self._is_tagger else self._label
        answers = await self._queue.answer(request, inputs, compute)
        return _list_response((answer.value for answer in answers), answers, self._name)

    def _label(self, inputs: list[Input]) -> list[Answer]:
        results = self._pipeline(
            [dict(zip(("text", "text_pair"), x, strict=False)) for x in inputs]
        )
        values = (_classified({x["label"]: x["score"] for x in result}) for result in results)
        return list(map(Answer, values, _count_tokens(self._tokenizer, inputs)))

    def _tag(self, inputs: list[Input]) -> list[Answer]:
        results = self._pipeline([text for (text,) in inputs])
        values = ({"entities": [y | {"score": float(y["score"])} for y in x]} for x in results)
        return list(map(Answer, values, _count_tokens(self._tokenizer, inputs, truncation=False)))
