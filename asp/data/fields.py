"""Chooses which fields of a record the model reads, by their names and some of their values.

A record is a table's row or a JSON object. A field is one of its columns or keys, and `Fields` maps
each field's name to its values. A `position`, such as "line 3 of a.csv", is for error messages.

When the choice is unclear, the functions here raise an error that lists the fields. They never
guess, because calibrating on ids or labels would silently give a bad model.
"""

from __future__ import annotations

import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from asp.data.media import TEXT, kind_of
from asp.data.samples import CHAT_NAMES, Fields, is_chat

# Conventional field names, in order of preference. `CHAT_NAMES`, such as "messages", hold a *chat*:
# a list of conversation turns.
TEXT_NAMES = (*CHAT_NAMES, "text", "content", "sentence", "body")
PROMPT_NAMES = ("prompt", "instruction", "question", "query", "input")
_ANSWER_NAMES = ("completion", "response", "answer", "output")
_PAIR_FIRST_NAMES = (*PROMPT_NAMES, "premise", "sentence1", "question1", "text1", "anchor")
_PASSAGE_NAMES = ("text", "passage", "document", "context", "hypothesis", "sentence2")
_PAIR_NAMES = (*_PAIR_FIRST_NAMES, *_ANSWER_NAMES, *_PASSAGE_NAMES)
_COMMON_NAMES = {*TEXT_NAMES, *_PAIR_NAMES, "review", "comment", "message", "tweet", "title"}
_COMMON_NAMES |= {"description", "summary", "abstract", "caption", "feedback", "article"}
# Matches the names of fields that hold strings but no text, such as "url" or "user_id".
_METADATA_NAME = re.compile(
    r"(.*[ _.-])?(q?id|idx|uid|uuid|guid|key|index|hash|url|link|file|filename|path|label|"
    r"date|time|timestamp)s?"
)


@dataclass
class ReadOptions:
    """What the user and the model ask of a data source. Each file format's reader gets these."""

    fields: list[str]  # The field names that the user gave. If there are none, asp detects them.
    splits: tuple[str, ...]  # The preferred splits, such as "train", in order.
    max_files: int  # The most image or audio files to take from a folder.
    encoding: str | None  # The text files' encoding. None means that it is detected.
    kind: str | None = None  # What the model reads: "text", "image" or "sound". None if unknown.
    wants_pairs: bool = False  # Whether the model scores pairs of texts, as a reranker does.
    # The readers add what they chose, such as "utf-8" or "train split", to be shown to the user.
    notes: set[str] = field(default_factory=set)

    def asks_for(self, part: str) -> bool:
        """Tell whether a field that the user named is in this part: a JSON list or an Excel sheet.

        For example, the field "results.text" is in the part "results".
        """
        return any(f"{name}.".startswith(f"{part}.") for name in self.fields)

    def may_read(self, name: str) -> bool:
        """Tell whether the user named this field or, if none was named, it is a usual text name."""
        return name in (self.fields or (*TEXT_NAMES, *_PAIR_FIRST_NAMES))

    def choose_part(self, names: list[str], path: Path) -> str:
        """Choose which of a JSON document's lists or a workbook's sheets holds the records.

        One that contains a field that the user named comes first, then one named after a split.
        """
        found = [*filter(self.asks_for, names), *(split for split in self.splits if split in names)]
        if not found and len(names) > 1:
            raise ValueError(
                f"it is unclear which part of {path} holds the records: {list_names(names)}. "
                f"Choose one, as in --field {names[0] + '.text'!r}."
            )
        return (found or names)[0]


def choose_fields(fields: Fields, options: ReadOptions, position: str) -> list[str]:
    """Return the names of the fields to read. `fields` pools the values of several records."""
    if options.fields:
        return _check_requested(fields, options.fields, position)
    filled = {name: values for name, values in fields.items() if values}
    # Each field's kind is "text", "image" or "sound".
    kinds = {name: kind_of(values[0]) for name, values in filled.items()}
    media = [name for name, kind in kinds.items() if kind != TEXT]
    if media and options.kind != TEXT:
        return [next((name for name in media if kinds[name] == options.kind), media[0])]
    # The fields that hold strings other than metadata and numbers.
    strings = [
        name
        for name, values in filled.items()
        if all(isinstance(value, str) for value in values)
        and not (_METADATA_NAME.fullmatch(name) or all(map(is_number, values)))
    ]
    prose = [name for name in strings if is_prose(filled[name])]
    tokens = ["input_ids"] if "input_ids" in filled else []
    if options.wants_pairs:
        pair = [name for name in strings if name in (*_PAIR_NAMES, *prose)]
        if len(pair) == 2:
            return sorted(pair, key=lambda name: name not in _PAIR_FIRST_NAMES)
        if tokens:
            return tokens
        raise ValueError(
            f"this model scores pairs of texts, and {position} has no clear pair among "
            f"{list_names(fields)}. Name two fields, as in --field query,passage. If the model "
            "scores single texts, name one."
        )
    if conventional := _find_conventional(fields, strings, prose):
        return conventional
    # No name is conventional, so judge by the values. The first non-empty group below decides.
    chats = [name for name, values in filled.items() if is_chat(values[0])]
    nested = [name for name in prose if name.rpartition(".")[2] in TEXT_NAMES]  # As in "doc.text".
    # Leave out fields whose values mostly repeat, because those hold categories.
    varied = [name for name in strings if len(set(filled[name])) > len(filled[name]) / 2]
    only = strings if len(fields) == 1 else []  # A record's sole field, if it holds strings.
    candidates = chats or nested or prose or tokens or varied or only or media
    # If prose stands beside a short field with a name such as "content", either may be the text.
    if len(candidates) == 1 and not (prose and set(strings).intersection(TEXT_NAMES)):
        return candidates
    raise ValueError(
        f"it is unclear which field holds the text at {position}. "
        f"Choose with --field among {list_names(fields)}."
    )


def _check_requested(fields: Fields, requested: list[str], position: str) -> list[str]:
    """Return the fields that the user named, or raise if the record lacks one."""
    whole = ",".join(requested)  # The option is split at commas, but a name may contain one.
    names = [name for name in fields if re.sub(" *, *", ",", name) == whole] or requested
    if absent := [name for name in names if name not in fields]:
        choices = list_names(fields)
        raise ValueError(f"{position} has no field {absent[0]!r}. Choose among {choices}.")
    if len(names) > 2 or len(set(names)) < len(names):
        raise ValueError(f"--field takes one name or two different names, got {whole!r}.")
    return names


def _find_conventional(fields: Fields, strings: list[str], prose: list[str]) -> list[str]:
    """Find a conversation, a text, or a prompt with its answer, by their conventional names.

    `strings` names the fields that hold strings other than metadata, and `prose` those of them
    that hold sentences. The result is empty if no field has a conventional name.
    """
    for name in TEXT_NAMES:
        # A field named "text" is accepted even if its values are short. The other names must hold
        # sentences, because a short "content", for example, may be a content type.
        is_text = name in (strings if name == "text" else prose)
        if is_text or any(map(is_chat, fields.get(name, ()))):
            return [name]
    prompts = [name for name in PROMPT_NAMES if name in strings]
    answers = [name for name in _ANSWER_NAMES if name in strings]
    if prompts and answers:
        extras = [name for name in ("input", "context", "system") if name in fields]
        return list(dict.fromkeys([prompts[0], *extras, answers[0]]))
    if "prompt" in strings:
        return ["prompt"]
    # With no prose anywhere, accept a conventional name whose values are short, or even missing.
    named = [name for name in TEXT_NAMES if name in fields and not prose]
    return [name for name in named if fields[name]][:1] or named[:1]


def is_column_name(cell: str, fields: list[str]) -> bool:
    """Tell whether a table's cell looks like a column name.

    It does if it is a common name, is written in snake_case, or is among the user's `fields`.
    """
    is_common = cell in _COMMON_NAMES or (" " not in cell and bool(_METADATA_NAME.fullmatch(cell)))
    is_snake_case = cell.isidentifier() and "_" in cell and not re.search(r"\d\d", cell)
    return is_common or is_snake_case or (cell in fields and not cell.isdigit())


def is_prose(texts: Sequence[str]) -> bool:
    """Tell whether the typical text has at least three words."""
    # Chinese, Japanese and Thai have no spaces, so two of their characters count as a word.
    word = r"[\u0e00-\ud7ff]{2}|[^\s\u0e00-\ud7ff]+"
    counts = [len(re.findall(word, text[:200])) for text in texts]
    return bool(counts) and statistics.median(counts) >= 3


def is_number(text: str) -> bool:
    """Tell whether the text is a number, a percentage, or a date or time in digits."""
    return re.fullmatch(r"\s*[-+]?\d[\d.,:/ -]*([eE][-+]?\d+)?%?", text.rstrip()) is not None


def list_names(names: Iterable[str]) -> str:
    """Quote the names for an error message, shortening long names and long lists."""
    quoted = [repr(name[:40]) for name in names]
    return ", ".join(quoted[:30]) + (", ..." if len(quoted) > 30 else "")
