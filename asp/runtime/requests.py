"""The two jobs that a `Decoder` does for a sequence: scoring its tokens, and generating more."""

from __future__ import annotations

import torch
from torch import Tensor

from asp.runtime.generation_options import GenerationOptions
from asp.runtime.sampling import Lengths, constrain, next_token
from asp.runtime.tokenizer import TextStream


class Request:
    """One sequence in a `Decoder`'s batch."""

    needs_all_logits = False  # If not, it needs only those that follow its last token.

    def __init__(self, prompt: list[int]) -> None:
        self.tokens = list(prompt)  # The prompt and any generated tokens, without padding.
        self.is_finished = False
        self.error: Exception | None = None

    def receive(self, logits: Tensor, end: int) -> None:
        """Take the logits that follow the last `len(logits)` of the first `end` tokens."""
        raise NotImplementedError

    def fail(self, error: Exception) -> None:
        self.is_finished, self.error = True, error

    def raise_if_failed(self) -> None:
        if self.error is not None:
            raise self.error


class Scoring(Request):
    """Writes the logits of each token i to the row `rows[i]` of `output`."""

    needs_all_logits = True

    def __init__(self, tokens: list[int], output: Tensor, rows: Tensor) -> None:
        super().__init__(tokens)
        self._output, self._rows = output, rows

    def receive(self, logits: Tensor, end: int) -> None:
        self._output[self._rows[end - len(logits) : end]] = logits
        self.is_finished = end == len(self.tokens)


class Generation(Request):
    """Appends tokens to the prompt until an end token, a stop string or the limit.

    Args:
        prompt: The tokens to continue.
        options: How to choose each token, and how many are wanted.
        limit: The most tokens that fit after the prompt.
        generator: The source of randomness for sampling. None means torch's global generator.
        text: Receives the new tokens and watches for stop strings, if it is given.
        padded_length: The prompt's length in its padded batch, which some options count from.
    """

    def __init__(
        self,
        prompt: list[int],
        options: GenerationOptions,
        limit: int,
        generator: torch.Generator | None,
        text: TextStream | None,
        padded_length: int,
    ) -> None:
        super().__init__(prompt)
        self._options, self._generator, self._padded_length = options, generator, padded_length
        self.wanted = options.count_new_tokens(padded_length)
        self._limit, self.text = min(limit, self.wanted), text
        self.new_tokens: list[int] = []
        self.has_stopped = False  # Whether an end token or a stop string has finished it.

    def receive(self, logits: Tensor, end: int) -> None:
        (row,) = logits.numpy()
        lengths = Lengths(self._padded_length, len(self.new_tokens), self.wanted)
        constrain(row, self.tokens, lengths, self._options)  # This changes the logits in place.
        token = next_token(row, self._options, self._generator)
        self.tokens.append(token)
        self.new_tokens.append(token)
        self.has_stopped = token in self._options.end_tokens
        self.is_finished = self.has_stopped or len(self.new_tokens) == self._limit
        if self.text is not None:
            self.text.add(None if self.has_stopped else token, is_last=self.is_finished)
            if self.text.has_stopped:
                self.has_stopped = self.is_finished = True
