import csv
import gzip
import io
import itertools
import json
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asp.cli.data.reading import Reading

TEXTS = ['The café, she said, was "fine".', "Naïve code; slow loops", "It rained for 3 days"]


def opened(path, field=None):
    return Reading(path, field, splits=(), most=100)


@pytest.fixture
def read(tmp_path):
    def call(name, content, field=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(opened(tmp_path / name, field))

    return call


def table(rows, separator=",", **options):
    csv.writer(out := io.StringIO(), delimiter=separator, lineterminator="\n", **options).writerows(
        rows
    )
    return out.getvalue()


def json_lines(records):
    return "\n".join(json.dumps(each, ensure_ascii=False) for each in records)


ROWS = [[f"r{at}", text, at] for at, text in enumerate(TEXTS)]
RECORDS = [{"id": name, "text": text, "label": label} for name, text, label in ROWS]
FILES = {
    "a.txt": "\n\n".join(TEXTS),
    "a.jsonl": json_lines(RECORDS) + "\n \n",
    "lines.txt": "\n" + json_lines(RECORDS),
    "a.json": json.dumps(RECORDS, indent=2),
    "a.csv": table([["id", "text", "label"], *ROWS]),
    "a.tsv": table([["id", "text", "label"], *ROWS], "\t"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_format_in_every_encoding(read, name, newline):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"):
        content = FILES[name].replace("\n", newline).encode(encoding)
        assert read(name, content) == read(f"{name.upper()}.GZ", gzip.compress(content)) == TEXTS


@pytest.mark.parametrize(
    "content",
    [
        table([[" ID", "Text ", "Label"], *ROWS], ";"),
        table([["id", "text", "label"], *ROWS], "|", quoting=csv.QUOTE_ALL),
        "sep=;\n" + table([["id", "text", "label"], *ROWS], ";"),
        table([["Text", "", ""], ["", "", ""], ["id", "text", "label"], *ROWS, ["", "", ""]], ";"),
        "Reviews, all of them\n\n" + table([["id", "review", "stars"], [], *ROWS], ";"),
        table(
            [["id", "text", "label"], ROWS[0], ["id", "text", "label"], *ROWS[1:], ["r9", "", 1]]
        ),
        table([["", "text", ""], *([at, text, ""] for at, text in enumerate(TEXTS))]),
        table([["How did you like it, all in all?", "text", "2023"], *ROWS]),
        table(ROWS),
        table([["text"], *zip(TEXTS)]),
        table([["Review"], *zip(TEXTS)], ";"),
        table(zip(TEXTS)),
        "\n".join(["sentence\tlabel", *(f"{text}\t1" for text in TEXTS)]),
    ],
)
def test_tables_as_spreadsheets_save_them(read, content):
    assert read("a.csv", content) == TEXTS


def test_a_quote_in_a_tsv_file_may_be_text(read):
    assert read("a.tsv", 'text\tlabel\n"so it is\t1\nand so\t0\n') == ['"so it is', "and so"]


@pytest.mark.parametrize(
    "content",
    [
        '"a"\n"b"',
        '["a", "b"]',
        '{"body": "a", "label": 1}\n{"Text": "b", "url": "c"}',
        '{"text": "a"}\n{"text": null, "id": "x"}\n{}\n\ufeff{"text": "b"}',
        '{"messages": [{"content": "a\\n"}, "b"]}',
        '{"version": 1.1, "data": [{"text": "a"}, {"text": "b"}], "more": {}}',
        '{"text": "a", "examples": ["x"]}\n{"text": "b", "examples": []}',
        '{"text": {"0": "a", "1": "b"}, "label": {"0": 1, "1": 0}}',
    ],
)
def test_other_shapes_of_json(read, content):
    assert read("a.json", content) == ["a", "b"]


CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]


@pytest.mark.parametrize(
    "record",
    [
        {"id": "r1", "prompt": "Why?", "messages": CHAT},
        {
            "id": "r1",
            "conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}],
        },
        {
            "messages": [
                {**each, "content": [{"type": "text", "text": each["content"]}]} for each in CHAT
            ]
        },
        {"Prompt": "Why?", "Completion": "So."},
        {"instruction": "Why?", "input": "", "output": "So."},
        CHAT,
    ],
)
def test_conversations(read, record):
    assert read("a.jsonl", json_lines([record] * 2)) == [CHAT] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("start", ["字", "a字", "ab字"])
def test_a_large_file_without_ascii(read, start, encoding):
    lines = [start, *["今日は天気がとても良いですね😀" * 9] * 4000]
    assert read("a.txt", "\n".join(lines).encode(encoding)) == lines


def test_a_call_of_a_tool_is_a_turn(read):
    call = {"role": "assistant", "tool_calls": [{"name": "f"}]}
    chat = [*CHAT, {"role": "assistant", "content": ""}]
    assert read("a.jsonl", json_lines([{"messages": [*CHAT, call]}])) == [chat]


def test_a_folder_gives_the_split_that_is_wanted(tmp_path):
    for name in ("test", "wiki.valid"):
        (tmp_path / f"{name}.txt").write_text(name)
    for splits, line in ((("train", "validation"), "wiki.valid"), (("test",), "test")):
        assert list(Reading(tmp_path, None, splits=splits, most=9)) == [line]


def test_field_settles_what_is_unclear(read):
    content = table([["id", "Premise", "hypothesis"], *([1, text, "So it is."] for text in TEXTS)])
    with pytest.raises(ValueError, match="--field among 'id', 'premise', 'hypothesis'"):
        read("a.csv", content)
    assert read("a.csv", content, "PREMISE") == TEXTS
    with pytest.raises(ValueError, match=r"no field 'body'. Choose among 'id', 'premise'"):
        read("a.csv", content, "body")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": oops}', "not valid JSON at line 3"),
        ("a.jsonl", b'{"text": "a"}\n{"q": "b", "a": "c"}', "at line 2.* among 'q', 'a'"),
        ("a.jsonl", b'{"id": "r1", "label": 1}', "among 'id', 'label'"),
        ("a.jsonl", b'{"text": 3}', "'text' is no text at line 1"),
        ("a.json", b'[{"text": "a"},', "cut short"),
        ("a.json", b'{"a":' * 200_000, "nested too deeply"),
        ("a.json", b'"' + b"a " * 2**24, "over 16,777,216 characters"),
        ("a.csv", b"id,text\n1,a b\n2,c, d\n", r"line 3 \(3 cells for 2 columns"),
        ("a.csv", b'id,text\n1,"a b\n2,c\n', "not a valid table"),
        ("a.csv", b"text,Text\na,b\n", "two columns named 'text'"),
        ("a.csv", b"id,text\n", "holds no text"),
        ("a.txt", b"\xef\xbb\xbf \r\n", "holds no text"),
        ("a.txt", b"", "holds no text"),
        ("a.txt", bytes(range(256)) * 9, "not readable text. Save it as UTF-8"),
        ("a.txt", b"ok\n" * 2**19 + b"caf\xe9 au lait", "not readable text after line"),
        ("a.txt", "déjà vu\n".encode() + b"caf\xe9", "not readable text"),
        ("a.gz", gzip.compress(b"some text\n" * 99)[:-12], "damaged gzip"),
        ("a.xlsx", b"PK", "Save it as CSV"),
        ("a.parquet", b"PAR1", "cannot be read"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_faults_name_their_cause(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(name, content)


def test_parquet_needs_the_extra(tmp_path, monkeypatch):
    import datasets

    datasets.Dataset.from_list(RECORDS).to_parquet(tmp_path / "a.parquet")
    assert list(opened(tmp_path / "a.parquet")) == list(opened(tmp_path)) == TEXTS
    datasets.Dataset.from_list(RECORDS).save_to_disk(tmp_path / "saved")
    assert list(opened(tmp_path / "saved")) == TEXTS
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ImportError, match=r"asp-sparsity\[data\]"):
        opened(tmp_path / "a.parquet")


LINES = st.text(st.characters(categories=("L", "N", "P", "S")) | st.just(" "), min_size=1)


@given(st.lists(LINES.map("Some words {} end".format), min_size=1, max_size=5))
def test_any_utf8_texts_come_back(tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("texts")
    files = {
        "a.txt": "\n".join(texts),
        "a.jsonl": json_lines({"text": each} for each in texts),
        "a.csv": table([["id", "text"], *enumerate(texts)], ";"),
    }
    for name, content in files.items():
        (folder / name).write_text(content, "utf-8")
        assert list(opened(folder / name)) == texts


@pytest.mark.parametrize(
    ("name", "start", "record"),
    [
        ("a.txt", "", "a few words "),
        ("a.json", '{"data": [', '{"text": "a few words"}, '),
        ("a.csv", "id,text\n", "1,a few words\n"),
    ],
)
def test_a_file_ten_times_larger_takes_no_more_memory(tmp_path, name, start, record):
    peaks = []
    for size in (3_000_000, 3_000_000, 30_000_000):  # the first fills caches
        (tmp_path / name).write_text(start + record * (size // len(record)))
        tracemalloc.start()
        assert len(list(itertools.islice(opened(tmp_path / name), 20))) == 20
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.05 * peaks[1]


def test_the_report_escapes_what_it_quotes(tmp_path):
    (tmp_path / "a.jsonl").write_text(json_lines([{"bo\x1bdy": "red \x1b[31m\u202e text"}] * 3))
    reading = opened(tmp_path / "a.jsonl")
    next(reading), next(reading)
    assert str(reading).isprintable() and "Read 2 line(s)" in str(reading)
    assert r"(field 'bo\x1bdy', utf-8). The first: 'red \x1b[31m\u202e text'" in str(reading)
