import json

import pytest

import qplug
from qplug.inputs.files import check_data_paths, read_prompts, read_text

TEXT = "Café au lait\n\n 東京 \nlast line\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_text_as_people_save_it(tmp_path, encoding, newline):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding, newline=newline)
    assert read_text(path) == TEXT.rstrip()
    assert read_prompts(path) == ["Café au lait", "東京", "last line"]


def test_accents_saved_apart_from_their_letters(tmp_path):
    (tmp_path / "text.txt").write_text("Cafe\u0301\n\n \n", "utf-8")
    assert read_text(tmp_path / "text.txt") == "Caf\xe9"


@pytest.mark.parametrize(
    "content",
    [
        '{"text": "one\\ntwo", "id": 1}\n{"text": "a\u2028b"}',
        '\ufeff{"prompt": "one\\ntwo"}\r\n\r\n  \r\n\ufeff"a\u2028b"\r\n{"text": ""}',
        json.dumps([{"text": "one\ntwo"}, {"text": "a\u2028b"}], indent=2),
    ],
)
def test_json_lines(tmp_path, content):
    path = tmp_path / "text.JSONL"
    path.write_bytes(content.encode())
    assert read_text(path) == "one\ntwo\n\na\u2028b"
    assert read_prompts(path) == ["one\ntwo", "a\u2028b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café".encode("cp1252"), "save it as UTF-8"),
        ("a.txt", b"PK\x03\x04\x00\x00", "not plain text"),
        ("a.txt", b" \r\n\r\n", "holds no text"),
        ("a.txt", b"", "holds no text"),
        ("a.csv", b"id,text\n1,hello\n", "is a table"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"', "line 3: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', 'line 2: .* "text" string'),
        ("a.jsonl", b'{"text": null}', "line 1"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(qplug.UsageError, match=message):
        read_text(tmp_path / name)


def test_paths_are_checked_before_any_model_loads(tmp_path):
    for name, text in {"a": "same", "b": "same", "c": "else"}.items():
        (tmp_path / name).write_text(text)

    def check(data, calibration):
        check_data_paths(qplug.Settings(data=str(tmp_path / data), calibration=str(tmp_path / calibration)))

    check("a", "c")
    for data, calibration in [("a", "a"), ("a", "b"), (".", ".")]:
        with pytest.raises(qplug.UsageError, match="repeats the data"):
            check(data, calibration)
    with pytest.raises(qplug.UsageError, match=r"--calibration: .*missing does not exist"):
        check("a", "missing")
