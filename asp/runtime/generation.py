"""What `asp.load_exported` returns for a causal language model, with transformers' `generate`.

This file checks the arguments and converts between padded tensors and *requests*, one for each
sequence. A `Decoder` runs the requests. The *manifest* is the export's JSON metadata.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from asp.runtime import archive
from asp.runtime.decoder import Decoder
from asp.runtime.generation_options import GenerationOptions
from asp.runtime.requests import Generation, Request, Scoring
from asp.runtime.sampling import seeded_generator
from asp.runtime.structure import Record
from asp.runtime.tokenizer import ExportedTokenizer, TextStream, transformers_tokenizer

_MAX_RUNNING = 64  # The rows of a larger batch wait for earlier ones to finish.


class ExportedLanguageModel:
    """An exported causal language model. Several threads may use it at once."""

    def __init__(self, export: archive.LoadedExport) -> None:
        self._export = export
        self._config = export.manifest["language_model"]  # The step's sizes and default options.
        self.max_length: int = self._config["max_length"]
        # The decoder of the last call that had a single prompt, whose cache the next such call
        # reuses. Popping from a deque is atomic, so two threads never get the same decoder.
        self._previous: collections.deque[Decoder] = collections.deque(maxlen=1)

    def __repr__(self) -> str:
        return f"<exported {self._export.manifest['model']}, max_length={self.max_length}>"

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The file's tokenizer as an object of transformers, or None if the file has none."""
        return transformers_tokenizer(self._export.side_files)

    @functools.cached_property
    def plain_tokenizer(self) -> ExportedTokenizer:
        """The file's tokenizer in a form that needs no transformers. Raises if there is none."""
        return ExportedTokenizer(self._export.side_files)

    def __call__(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Record:
        """Return an output whose `logits` cover every position, and are zero at the padding."""
        prompts, is_token = self._unpadded_prompts(input_ids, attention_mask)
        shape = (*input_ids.shape, self._config["logits"])  # That entry is the vocabulary size.
        logits = torch.zeros(shape, dtype=torch.float32, device="cpu")
        rows = [row.nonzero()[:, 0] for row in is_token]
        for _ in _steps(
            Decoder(self._export, _MAX_RUNNING), list(map(Scoring, prompts, logits, rows))
        ):
            pass
        # A `Record` is a dict that can be read like a transformers output, as in `output.logits`.
        return Record(logits=logits)

    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        streamer: Any = None,
        tokenizer: Any = None,
        seed: int | None = None,
        **options: Any,
    ) -> Tensor:
        """Return the prompts followed by their new tokens, as transformers' `generate` does.

        If a single prompt shares a prefix with the previous call's prompt and answer, that prefix
        is not computed again. That makes the next turn of a chat cheap.

        Args:
            input_ids: The prompts, of shape [batch, tokens].
            attention_mask: 1 for a token and 0 for padding, which may be on either side.
            streamer: An object like transformers' `TextStreamer`. Its `put` method receives the
                prompts and then each step's new tokens. Its `end` method is called last.
            tokenizer: A transformers tokenizer to find `stop_strings` with, if not the file's own.
            seed: Makes this call's sampling repeatable, and leaves torch's global generator alone.
            **options: Fields of `GenerationOptions`, such as `max_new_tokens`, `do_sample` and
                `stop_strings`. They mean what they do in transformers. An option that is left out
                takes its value from the exported model's generation config.
        """
        settings, generator = self.options(**options), seeded_generator(seed)
        if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
            raise TypeError(f"streamer must have the methods put and end, got {_show(streamer)}.")
        end_tokens, pad = settings.end_tokens, settings.pad_token_id
        # Like transformers, infer the mask from the padding token, if it is not an end token.
        if attention_mask is None and pad not in (None, *end_tokens) and torch.is_tensor(input_ids):
            attention_mask = input_ids != int(pad or 0)
        prompts, _ = self._unpadded_prompts(input_ids, attention_mask)
        pad = next(iter(end_tokens), 0) if pad is None else pad
        limit, requests = max(1, self.max_length - max(map(len, prompts))), []
        for prompt in prompts:
            text = None
            if stops := settings.stops:
                backend = self._tokenizers_backend(tokenizer)
                text = TextStream(backend, stops, prompt, may_start_in_context=True)
            requests.append(Generation(prompt, settings, limit, generator, text, len(input_ids[0])))

        columns: list[list[int]] = []  # The batch's new tokens, one step after another.
        try:
            if streamer is not None:
                streamer.put(input_ids)
            for _ in self.run(requests):
                while column := _column(requests, len(columns), pad):
                    columns.append(column)
                    if streamer is not None:
                        streamer.put(torch.tensor(column, device="cpu"))
        finally:
            if streamer is not None:
                streamer.end()
        self.warn_if_cut_short(requests)
        return torch.cat([input_ids.long(), torch.tensor(columns, device="cpu").T], dim=1)

    def options(self, **given: Any) -> GenerationOptions:
        """Check options of `generate`, and complete them with the model's defaults."""
        return GenerationOptions.for_call(self._config["defaults"], given)

    def text_request(
        self,
        prompt: list[int],
        options: GenerationOptions,
        generator: torch.Generator | None,
        is_chat: bool,
    ) -> Generation:
        """Return a request whose `text` is a chat's answer, or the prompt's continuation."""
        ids = torch.tensor([prompt], dtype=torch.int64, device="cpu")
        self._unpadded_prompts(ids, None)  # This raises if the prompt is invalid.
        text = TextStream(self.plain_tokenizer.backend, options.stops, [] if is_chat else prompt)
        limit = max(1, self.max_length - len(prompt))
        return Generation(prompt, options, limit, generator, text, len(prompt))

    def run(self, requests: Sequence[Request]) -> Iterator[None]:
        """Run the requests to their end, and yield after every step."""
        decoder = None
        if is_single := len(requests) == 1:
            with contextlib.suppress(IndexError):
                decoder = self._previous.pop()
        decoder = decoder or Decoder(self._export, min(len(requests), _MAX_RUNNING))
        yield from _steps(decoder, requests)
        if is_single:
            self._previous.append(decoder)

    def warn_if_cut_short(self, requests: Sequence[Generation]) -> None:
        """Warn once if any of these finished requests has reached the export's length limit."""
        for request in requests:
            if not request.has_stopped and (count := len(request.new_tokens)) < request.wanted:
                warnings.warn(
                    f"generation stopped after {count} of {request.wanted} new tokens, because it "
                    f"reached the export's max_length of {self.max_length}.",
                    stacklevel=3,
                )
                return

    def _tokenizers_backend(self, tokenizer: Any) -> Any:
        """Return the `tokenizers.Tokenizer` inside a user's tokenizer, or else the file's own."""
        if tokenizer is None:
            return self.plain_tokenizer.backend
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise TypeError(f"tokenizer must be a fast transformers one, got {_show(tokenizer)}.")
        return tokenizer.backend_tokenizer

    def _unpadded_prompts(self, ids: Tensor, mask: Tensor | None) -> tuple[list[list[int]], Tensor]:
        """Validate the inputs. Return each row's tokens without padding, and the mask as bools."""
        if not torch.is_tensor(ids) or ids.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"input_ids must be a tensor of integers, got {_show(ids)}.")
        if ids.dim() != 2 or not ids.numel() or not ids.is_cpu:
            raise ValueError(f"input_ids must be [batch, tokens] on the CPU, got {_show(ids)}.")
        mask = torch.ones_like(ids) if mask is None else mask
        if not torch.is_tensor(mask) or mask.shape != ids.shape or not mask.is_cpu:
            shape = list(ids.shape)
            raise ValueError(f"attention_mask must be {shape} on the CPU, got {_show(mask)}.")
        if not ((is_token := mask == 1) | (mask == 0)).all():
            raise ValueError("attention_mask must hold only 1 for tokens and 0 for padding.")
        size = self._config["vocabulary"]
        if len(unknown := ids[(ids < 0) | (ids >= size)]):
            raise ValueError(f"token {int(unknown[0])} is outside the vocabulary of {size} tokens.")
        prompts = [row[row_mask].tolist() for row, row_mask in zip(ids, is_token, strict=True)]
        if not all(prompts):
            raise ValueError(f"row {prompts.index([])} of input_ids is all padding.")
        if (longest := max(map(len, prompts))) > self.max_length:
            raise ValueError(
                f"a prompt has {longest} tokens, but the export's max_length is {self.max_length}. "
                "Shorten the prompt, or export with a larger max_length."
            )
        return prompts, is_token


def _steps(decoder: Decoder, requests: Sequence[Request]) -> Iterator[None]:
    """Yield after each step, until all the requests are finished. Raises if one of them fails."""
    decoder.set_requests(requests)
    while not all(request.is_finished for request in requests):
        decoder.step()
        for request in requests:
            request.raise_if_failed()
        yield


def _column(requests: Sequence[Generation], index: int, pad: int) -> list[int] | None:
    """Return every request's new token at `index`, or None if one is missing or all are padding.

    A request that has finished earlier gets `pad`.
    """
    has_token = [len(request.new_tokens) > index for request in requests]
    pairs = list(zip(requests, has_token, strict=True))
    if not any(has_token) or not all(has or request.is_finished for request, has in pairs):
        return None
    return [request.new_tokens[index] if has else pad for request, has in pairs]


def _show(value: object) -> str:
    """Describe an invalid argument for an error message."""
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return f"{value.dtype} {list(value.shape)} on {value.device}"
