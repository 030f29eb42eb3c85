"""Choose the fields that the model reads, by their names and a sample of their values."""

from __future__ import annotations

import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from asp.data.media import TEXT, kind_of
from asp.data.samples import CHATS, Columns, is_chat

TEXTS = (*CHATS, "text", "content", "sentence", "body")
PROMPTS = ("prompt", "instruction", "question", "query", "input")
ANSWERS = ("completion", "response", "answer", "output")
PAIR_STARTS = (*PROMPTS, "premise", "sentence1", "question1", "text1", "anchor")
PAIR_ENDS = (*ANSWERS, "text", "passage", "document", "context", "hypothesis", "sentence2")
METADATA = re.compile(
    r"(.*[ _.-])?(q?id|idx|uid|uuid|guid|key|index|hash|url|link|file|filename|path|label|"
    r"date|time|timestamp)s?"
)


@dataclass
class Request:
    """What the user and the model ask of a source."""

    fields: list[str]
    splits: tuple[str, ...]
    most_files: int
    encoding: str | None
    kind: str | None = None
    wants_pairs: bool = False


def choose(columns: Columns, request: Request, place: str) -> list[str]:
    """Return the names of the fields to read, or raise an error that lists the candidates."""
    if request.fields:
        return _requested(columns, request.fields, place)
    filled = {name: values for name, values in columns.items() if values}
    kinds = {name: kind_of(values[0]) for name, values in filled.items()}
    media = [name for name, kind in kinds.items() if kind != TEXT]
    if media and request.kind != TEXT:
        return [next((name for name in media if kinds[name] == request.kind), media[0])]
    strings = [
        name
        for name, values in filled.items()
        if all(isinstance(value, str) for value in values)
        and not (METADATA.fullmatch(name) or all(map(is_number, values)))
    ]
    prose = [name for name in strings if is_prose(filled[name])]
    tokens = ["input_ids"] if "input_ids" in filled else []
    if request.wants_pairs:
        pair = [name for name in strings if name in (*PAIR_STARTS, *PAIR_ENDS, *prose)]
        if len(pair) == 2:
            return sorted(pair, key=lambda name: name not in PAIR_STARTS)
        if tokens:
            return tokens
        raise ValueError(
            f"this model scores pairs of texts, and {place} has no clear pair among "
            f"{listed(columns)}. Name two fields, as in --field query,passage. If the model "
            "scores single texts, name one."
        )
    if known := _known_fields(columns, strings, prose):
        return known
    chats = [name for name, values in filled.items() if is_chat(values[0])]
    nested = [name for name in prose if name.rpartition(".")[2] in TEXTS]
    # A field of a few short, repeated values holds categories.
    varied = [name for name in strings if len(set(filled[name])) > len(filled[name]) / 2]
    only = strings if len(columns) == 1 else []
    candidates = chats or nested or prose or tokens or varied or only or media
    # Prose beside a short field named "content" leaves it open which of them is the metadata.
    if len(candidates) == 1 and not (prose and set(strings).intersection(TEXTS)):
        return candidates
    raise ValueError(
        f"it is unclear which field holds the text at {place}. "
        f"Choose with --field among {listed(columns)}."
    )


def _requested(columns: Columns, fields: list[str], place: str) -> list[str]:
    whole = ",".join(fields)  # A column's own name may contain a comma.
    names = [name for name in columns if re.sub(" *, *", ",", name) == whole] or fields
    if missing := [name for name in names if name not in columns]:
        raise ValueError(f"{place} has no field {missing[0]!r}. Choose among {listed(columns)}.")
    if len(names) > 2 or len(set(names)) < len(names):
        raise ValueError(f"--field takes one name or two different names, got {whole!r}.")
    return names


def _known_fields(columns: Columns, strings: list[str], prose: list[str]) -> list[str]:
    """Find a conversation, a text, or a prompt with its answer, by their conventional names."""
    for name in TEXTS:
        is_text = name in (strings if name == "text" else prose)
        if is_text or any(map(is_chat, columns.get(name, ()))):
            return [name]
    prompts, answers = ([name for name in kind if name in strings] for kind in (PROMPTS, ANSWERS))
    if prompts and answers:
        extras = [name for name in ("input", "context", "system") if name in columns]
        return list(dict.fromkeys([prompts[0], *extras, answers[0]]))
    if "prompt" in strings:
        return ["prompt"]
    named = [name for name in TEXTS if name in columns and not prose]
    return [name for name in named if columns[name]][:1] or named[:1]


def is_prose(texts: Sequence[str]) -> bool:
    # Chinese, Japanese and Thai have no spaces, so two of their characters count as a word.
    words = [
        len(re.findall(r"[\u0e00-\ud7ff]{2}|[^\s\u0e00-\ud7ff]+", text[:200])) for text in texts
    ]
    return bool(words) and statistics.median(words) >= 3


def is_number(text: str) -> bool:
    return re.fullmatch(r"\s*[-+]?\d[\d.,:/ -]*([eE][-+]?\d+)?%?", text.rstrip()) is not None


def listed(names: Iterable[str]) -> str:
    quoted = [repr(name[:40]) for name in names]
    return ", ".join(quoted[:30]) + (", ..." if quoted[30:] else "")
