import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import sys
import tracemalloc

import openpyxl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asp.data.samples import Pair
from asp.data.source import DataSource

TEXTS = ['The café, she said, was "fine".', "Naïve code; slow loops", "It rained for 3 days"]


def opened(path, field=None, splits=(), **options):
    return DataSource(path, field, splits=splits, max_files=100, **options)


@pytest.fixture
def read(tmp_path):
    def call(name, content, field=None, wants_pairs=False, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        source = opened(tmp_path / name, field, **options)
        source.start("text", wants_pairs)
        return list(source)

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
        assert list(DataSource(tmp_path, None, splits=splits, max_files=9)) == [line]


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
        ("a.jsonl", b'{"text": 3}', "'text' is not text at line 1"),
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
        (
            "a.txt",
            (b"ok " * 99 + b"\n") * 4000 + b"caf\xe9 au lait",
            "not readable text after line",
        ),
        ("a.txt", "déjà vu\n".encode() + b"caf\xe9", "not readable text"),
        ("a.gz", gzip.compress(b"some text\n" * 99)[:-12], "damaged gzip"),
        ("a.xlsx", b"PK", "cannot be read .* Save it as CSV"),
        ("a.pdf", b"%PDF", "Save it as CSV"),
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
    source = opened(tmp_path / "a.jsonl")
    next(source), next(source)
    assert str(source).isprintable() and "Read 2 line(s)" in str(source)
    assert r"(field 'bo\x1bdy', utf-8). The first: 'red \x1b[31m\u202e text'" in str(source)


ENGLISH = ["The plot moves slowly but it pays off.", "Nobody in the cast seems to care."]


@pytest.mark.parametrize(
    ("encoding", "lines"),
    [
        ("cp1250", ["Książka była naprawdę świetna, choć długa.", "Żaden wątek się nie dłuży."]),
        ("cp1251", ["Книга оказалась очень интересной.", *ENGLISH * 10]),
        ("cp1252", ["Le début était très drôle, à mon avis.", "Ça coûte 5 €."]),
        ("cp1252", ["Die Größe des Saals störte überhaupt nicht."]),
        ("cp1252", ["A naïve scene in a café.", *ENGLISH * 20]),
        ("cp1253", ["Το βιβλίο ήταν πολύ ενδιαφέρον."]),  # noqa: RUF001
        ("cp1254", ["Kitabın başı çok güzeldi, ama sonu değil."]),  # noqa: RUF001
        ("cp1255", ["הספר הזה היה מעניין מאוד"]),
        ("cp932", ["この本はとても面白かったです。"]),
        ("gbk", ["这本书非常有意思，我很喜欢。"]),  # noqa: RUF001
        ("cp949", ["이 책은 정말 재미있었어요."]),
        ("utf-8", ["\x1b[31mred\x1b[0m and ~{ab~} and +AGE-"]),
    ],
)
def test_the_encoding_is_detected(read, encoding, lines):
    assert read("a.txt", "\n".join(lines * 5).encode(encoding)) == lines * 5
    assert (
        read("a.csv", table([["id", "text"], *enumerate(lines * 5)]).encode(encoding)) == lines * 5
    )


def test_an_encoding_can_be_named(read):
    content = "Le début était très drôle.".encode("mac-roman")
    assert read("a.txt", content, encoding="mac-roman") == ["Le début était très drôle."]
    with pytest.raises(ValueError, match="--encoding 'klingon' is unknown"):
        read("a.txt", content, encoding="klingon")


def test_two_encodings_in_one_file_are_refused(read):
    with pytest.raises(ValueError, match="--encoding"):
        read("a.txt", "déjà vu\n".encode() * 99 + "café au lait\n".encode("cp1252"))


def test_bz2_and_xz_are_decompressed(read):
    content = FILES["a.csv"].encode()
    assert (
        read("a.csv.bz2", bz2.compress(content))
        == read("a.csv.xz", lzma.compress(content))
        == TEXTS
    )


@pytest.mark.parametrize(
    "document",
    [
        {"description": "Some remarks by our readers", "tags": ["x"], "hits": RECORDS},
        {"status": "ok", "payload": {"count": 3, "entries": RECORDS}},
        {"about": "Some remarks by our readers", "texts": TEXTS},
        {"text": TEXTS, "label": ["pos", "neg", "pos"]},
        {"columns": ["id", "text", "label"], "data": ROWS},
        {"test": [{"text": "other"}], "train": RECORDS},
        [{"doc": {"text": text}, "origin": "a site for readers", "score": 1e999} for text in TEXTS],
        [{"title": "x", "paragraphs": [{"context": text} for text in TEXTS]}],
        [[text, "pos"] for text in TEXTS],
    ],
)
def test_json_gives_the_records_and_not_the_metadata(read, document):
    for indent in (None, 1):
        assert read("a.json", json.dumps(document, indent=indent), splits=("train",)) == TEXTS


@pytest.mark.parametrize(
    ("document", "names", "field"),
    [
        (
            {"licenses": [{"name": "Free for any use"}], "Notes": RECORDS},
            "'licenses', 'notes'",
            "notes.text",
        ),
        ({"text": "About this data set", "rows": RECORDS}, "'rows', 'text'", "rows.text"),
        ([{"content": "html", "page": text} for text in TEXTS], "'content', 'page'", "page"),
    ],
)
def test_an_unclear_document_lists_its_candidates(read, document, names, field):
    with pytest.raises(ValueError, match=names):
        read("a.json", json.dumps(document))
    assert read("a.json", json.dumps(document), field) == TEXTS


def test_the_preview_of_a_document_may_end_anywhere(read, monkeypatch):
    content = json.dumps({"rows": [{"text": "a", "n": [-1.5e3, True, None, {}], "é": "😀"}] * 3})
    for piece in range(7, 30):
        monkeypatch.setattr("asp.data.text_files.CHUNK", piece)
        for shift in range(4):
            assert read("a.json", " " * shift + content) == ["a"] * 3


def test_a_record_without_its_text_does_not_give_another_field(read):
    records = [{"note": "checked by the editor"}, {"note": "not checked at all", "text": TEXTS[0]}]
    assert read("a.jsonl", json_lines(records)) == TEXTS[:1]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.txt", ["Question\tWhy is the sky blue?", "Answer\tIt scatters light."]),
        ("a.txt", ["[Music]", "{unclear} words"]),
        ("a.csv", ["Superb", *ENGLISH]),
        ("a.csv", ["Bad review", *ENGLISH, "Comment", *ENGLISH]),
        ("a.csv", ["这本书很好看。", "结局太突然了。"]),
        ("a.csv", ["Well, it works.", "No, it does not.", "Yes, it does."]),
    ],
)
def test_a_first_line_is_not_taken_for_a_header(read, name, lines):
    assert read(name, "\n".join(lines)) == lines


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    "top", [[], [["Nr", "Kritik"]], [["Unsere Leser"], [], ["Nr", "Kritik"]], [["", "user_note"]]]
)
def test_a_table_with_unknown_column_names(read, separator, top):
    texts = ["Fine" if not top else "It's fine, isn't it", *TEXTS, *ENGLISH]
    assert read("a.csv", table([*top, *enumerate(texts)], separator)) == texts


def test_a_header_is_told_from_a_first_row_by_its_columns(read):
    rows = [[text, "very_good"] for text in TEXTS]
    assert read("a.csv", table([["Kritik", "Urteil"], *rows])) == TEXTS
    assert read("a.csv", table([["Superb", "very_good"], *rows])) == ["Superb", *TEXTS]
    assert read("a.csv", table([[text, "1,5"] for text in ENGLISH], ";")) == ENGLISH


def test_quotes_in_a_tsv_file_are_judged_row_by_row(read):
    lines = [*ENGLISH * 150, '"Dune" is long.', '"unclosed']
    content = "text\tn\n" + "".join(f"{line}\t1\n" for line in lines) + '"two\nlines"\t1\n'
    assert read("a.tsv", content) == [*lines, "two", "lines"]


def test_a_table_in_a_txt_file(read):
    assert read("a.txt", FILES["a.tsv"]) == read("a.txt", FILES["a.csv"]) == TEXTS


@pytest.mark.parametrize(
    ("header", "field", "wants_pairs"),
    [
        (["id", "passage", "query"], None, True),
        (["id", "text", "Question"], None, True),
        (["nr", "b", "a"], "A, b", False),
    ],
)
def test_two_columns_are_a_pair(read, header, field, wants_pairs):
    content = table([header, *([1, text, "why"] for text in TEXTS)])
    assert read("a.csv", content, field, wants_pairs) == [Pair("why", text) for text in TEXTS]


def test_a_query_is_paired_with_each_of_its_passages(read):
    content = json_lines([{"query": "why", "passages": TEXTS}] * 2)
    assert read("a.jsonl", content, wants_pairs=True) == [Pair("why", text) for text in TEXTS] * 2


@pytest.mark.parametrize(
    ("name", "content", "field", "message"),
    [
        ("a.txt", FILES["a.txt"], None, "no clear pair among 'text'"),
        ("a.csv", table([["query", "good", "bad"], TEXTS]), None, "among 'query', 'good', 'bad'"),
        ("a.csv", FILES["a.csv"], "text,passage", "no field 'passage'"),
        ("a.csv", FILES["a.csv"], "id,text,label", "one name or two"),
        ("a.txt", FILES["a.txt"], "review", "no field 'review'"),
    ],
    ids=range(5),
)
def test_a_pair_or_a_field_is_never_made_up(read, name, content, field, message):
    with pytest.raises(ValueError, match=message):
        read(name, content, field, wants_pairs=True)


def test_tokenized_records_lose_their_padding(read):
    record, expected = {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1]}, {"input_ids": [5, 6]}
    assert read("a.jsonl", json_lines([{**record, "task": "x"}] * 2)) == [expected] * 2
    assert read("a.csv", table([record, record.values()])) == [expected]
    assert read("a.json", "[[5, 6], [5, 6]]") == read("a.jsonl", "[5, 6]\n[5, 6]") == [expected] * 2


def test_a_conversation_in_a_cell(read):
    assert read("a.csv", table([["messages"], [json.dumps(CHAT)], [CHAT]])) == [CHAT] * 2


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.create_sheet("Empty")
    for row in [["Our readers"], [], ["ID", "Text", "Label"], *ROWS]:
        book.active.append(row)
    book.save(path := tmp_path / "a.xlsx")
    assert list(opened(path)) == TEXTS
    book.create_sheet("Notes").append(["Exported last night by hand"])
    book.save(path)
    assert list(opened(path)) == list(opened(path, "text")) == TEXTS
    book["Notes"].append(["text"])
    book.save(path)
    with pytest.raises(ValueError, match="'sheet', 'notes'"):
        opened(path)
    assert list(opened(path, "Sheet.Text")) == TEXTS


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_both_arrow_formats(tmp_path, writer):
    rows = pa.Table.from_pylist(RECORDS)
    with writer(tmp_path / "a.arrow", rows.schema) as file:
        file.write_table(rows)
    assert list(opened(tmp_path / "a.arrow")) == TEXTS


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a.md b/c.txt README.txt .d.txt logo.png", "a.md b/c.txt"),
        ("test-match.txt train-ride.txt", "test-match.txt train-ride.txt"),
        ("blood-test.txt night-train.txt z.txt", "blood-test.txt night-train.txt z.txt"),
        ("news_test.txt news_train.txt", "news_train.txt"),
        ("x/test/a.txt x/train/b.txt x/train/test.txt", "x/train/b.txt x/train/test.txt"),
        ("test-00.txt train-00.txt train-01.txt", "train-00.txt train-01.txt"),
        ("extra.txt test.txt train.txt", None),
    ],
)
def test_a_folder_loses_no_files_by_a_guess(tmp_path, names, expected):
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    if expected:
        assert list(opened(tmp_path, splits=("train",))) == expected.split()
    else:
        with pytest.raises(ValueError, match=r"'extra.txt', 'test.txt', 'train.txt'"):
            opened(tmp_path, splits=("train",))


def test_the_model_decides_which_kind_of_file_a_folder_gives(tmp_path):
    for name in ("a.png", "b.png", "c.txt"):
        (tmp_path / name).write_text("caption")
    assert opened(tmp_path).start("text", False) == "caption"
    assert opened(tmp_path).start("image", False).suffix == ".png"


def test_a_path_alone_opens_a_source(tmp_path):
    (tmp_path / "a.csv").write_text(FILES["a.csv"], "utf-8")
    assert list(DataSource(str(tmp_path / "a.csv"))) == TEXTS
