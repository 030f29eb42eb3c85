import json

import pytest

from asp.cli.texts import read_text

LINES = ['{"id": 1, "text": "café one"}', "", '{"text": "two\u2028lines"}', " ", ""]
EXPECTED = "café one\n\ntwo\u2028lines"


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_as_people_save_them(tmp_path, name, newline, encoding):
    (tmp_path / name).write_bytes(newline.join(LINES).encode(encoding))
    assert read_text(tmp_path / name) == EXPECTED
    (tmp_path / "plain").write_bytes(f"{{é}}{newline}b".encode(encoding))
    assert read_text(tmp_path / "plain") == "{é}\nb"


@pytest.mark.parametrize(
    "content",
    [
        json.dumps([{"text": "a"}, {"text": "b"}], indent=2),
        '"a"\n"b"',
        '{"body": "a", "label": 1}\n{"Text": "b", "url": "c"}',
        '{"messages": [{"role": "user", "content": "a\\n"}, {"role": "x", "content": "b"}]}',
    ],
)
def test_other_shapes_of_record(tmp_path, content):
    (tmp_path / "a.json").write_text(content)
    assert read_text(tmp_path / "a.json") == "a\n\nb"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n\n{"text": oops}', "not valid JSON at line 3"),
        (
            b'{"text": "a"}\n{"q": "b", "a": "c"}',
            "no \"text\" in the record at line 2, only 'q', 'a'",
        ),
        (b'{"text": null, "id": "x"}', '"text" is not a string in the record at line 1'),
        (b'"a"\n"caf\xe9"', "not utf-8 text at line 2"),
        (b"\xef\xbb\xbf \r\n", "holds no text"),
    ],
)
def test_faults_name_their_line(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / "a.jsonl")
