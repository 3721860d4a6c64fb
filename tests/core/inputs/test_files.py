import json
import tracemalloc

import pytest
from PIL import Image
from pretrained_folders import character_tokenizer, spelled

import qplug
from qplug.inputs import text_files
from qplug.inputs.files import TextSource, check_data_paths
from qplug.inputs.images import Picture
from qplug.inputs.text_files import MAX_CHARACTERS
from qplug.inputs.tokens import Windows

TEXT = "Café au lait\n\n 東京 \nlast line\n"


def read_text(path):
    (text,) = TextSource(path).beginnings(1000, 1000)
    return text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_text_as_people_save_it(tmp_path, encoding, newline):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding, newline=newline)
    assert read_text(path) == TEXT.rstrip()
    assert TextSource(path).prompts(9) == ["Café au lait", "東京", "last line"]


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
    assert TextSource(path).prompts(9) == ["one\ntwo", "a\u2028b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café".encode("cp1252"), "save it as UTF-8"),
        ("a.txt", b"PK\x03\x04\x00\x00", "not plain text"),
        ("a.txt", b" \r\n\r\n", "holds no text"),
        ("a.txt", b"", "holds no text"),
        ("a.xlsx", b"PK", "save it as CSV or Parquet"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"', "line 3: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"id": 2, "body": "b"}', "line 2: .* 'id', 'body' with --column"),
        ("a.json", b'```json\n["a"]\n```', "line 1: .* remove the code fence"),
        ("a.jsonl", b'"a"\n// b', "line 2: .* remove the comment"),
        ("a.jsonl", b'{"text": "a",}', "remove the comma"),
        ("a.jsonl", b"{'text': 'a'}", "write it with json.dumps"),
        ("a.jsonl", b'{"text": 7}', "line 1: 7 is neither text"),
        ("a.jsonl", b'{"text": null}', "holds no text"),
        ("a.json", b'["a",\n"b"\n"c"]', "line 3: not valid JSON"),
        ("a.json", b'["a",\n"b"', "line 2: not valid JSON"),
        ("a.json", b'["a",\n]', "line 2: not valid JSON"),
        ("a.json", b'[\n"a",\n7]', "line 3: each record"),
        ("a.jsonl", b'{"text": "a", "b": ' + b"[" * 64 + b"]" * 64 + b"}", "more than 64 levels"),
        pytest.param("a.jsonl", b"[" * 100_000, "more than 64 levels", id="endless nesting"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(qplug.UsageError, match=message):
        read_text(tmp_path / name)


def test_half_an_emoji_is_left_out_and_named(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "cut\ud83d short \U0001f600"}))
    source = TextSource(tmp_path / "a.jsonl")
    assert source.prompts(1) == ["cut short \U0001f600"] and "halves of characters" in source.warnings[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("sub/b.TXT", "a cat"),
        ("sub/b.png.txt", "a cat"),
        (
            "sub/metadata.jsonl",
            '{"file_name": "z.png", "text": "no"}\n{"file_name": "./b.png", "text": "a cat"}',
        ),
        ("metadata.csv", "Pets\nFile_Name;label;Caption\na.png;0;\nsub\\b.png;1;a cat"),
    ],
)
def test_captions_lie_beside_their_images_or_in_a_table(tmp_path, monkeypatch, name, content):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sub").mkdir()
    for image in ("a.png", "sub/b.png"):
        Image.new("RGB", (2, 2)).save(image)
    (tmp_path / name).write_text(content)
    for folder in (".", f"../{tmp_path.name}", str(tmp_path)):
        assert [each.caption() for each in qplug.read_images(qplug.Settings(data=folder))] == ["", "a cat"]


def test_a_caption_is_read_as_any_text_file_is(tmp_path):
    (tmp_path / "a.txt").write_text("Cafe\u0301\n", "utf-16")
    assert Picture(None, tmp_path / "a.png").caption() == "Caf\xe9"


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


@pytest.mark.parametrize("size", [1, 2, 3, 7])
@pytest.mark.parametrize("form", ["lines", "array", "indented"])
def test_records_do_not_depend_on_where_the_reading_stops(tmp_path, monkeypatch, size, form):
    monkeypatch.setattr(text_files, "_PIECE", size)
    texts = ['a "b" \\ ], [', "\U0001f600\n\u00e9", "last"]
    records = [{"id": [-1.5e3, None, {"a": True}], "text": text} for text in texts]
    whole = json.dumps(records, indent=2 if form == "indented" else None)
    (tmp_path / "a.json").write_text("\n".join(map(json.dumps, records)) if form == "lines" else whole)
    assert TextSource(tmp_path / "a.json").prompts(9) == texts


@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [
        ("a.txt", "", "one two\n"),
        ("a.jsonl", "", '{"text": "one two"}\n'),
        ("a.csv", "id;text\n", "1;one two\n"),
        ("a.json", "[", '{"text": "one two"},'),
    ],
)
def test_a_large_file_costs_no_more_than_its_beginning(tmp_path, name, start, unit):
    path = tmp_path / name
    path.write_text(start + unit * (20_000_000 // len(unit)))
    windows = Windows(character_tokenizer(), 7)
    tracemalloc.start()
    try:
        tokens, prompts = windows.read(TextSource(path), 1, 8, "--samples"), TextSource(path).prompts(2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (spelled(tokens), prompts) == ("one two", ["one two"] * 2)
    assert peak < 2_000_000


def test_beginnings_double_up_to_a_limit(tmp_path):
    (tmp_path / "a.txt").write_text("0123456789")
    assert list(TextSource(tmp_path / "a.txt").beginnings(2, 16)) == ["01", "0123", "01234567", "0123456789"]
    with pytest.raises(qplug.UsageError, match="too few tokens in its first 4 characters"):
        list(TextSource(tmp_path / "a.txt").beginnings(2, 4))


@pytest.mark.parametrize(("name", "form"), [("a.txt", "{}"), ("a.jsonl", '"{}"'), ("a.jsonl", '"{}')])
def test_an_endless_prompt_is_refused(tmp_path, name, form):
    (tmp_path / name).write_text('"a"\n' + form.format("a" * (MAX_CHARACTERS + 1)))
    with pytest.raises(qplug.UsageError, match=r"line 2: .* longer than 16,777,216 characters"):
        TextSource(tmp_path / name).prompts(2)


def test_a_folder_is_read_in_the_order_of_its_names(tmp_path):
    contents = {
        "b.txt": "two\nlines\n\n\n",
        "a/z.md": "one",
        "c.txt": " \n",
        "d.jsonl": '"three"',
        "e.TXT": "four",
    }
    for name, text in (contents | {".hidden.txt": "no", "README.md": "no", "b.pdf": "no"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert read_text(tmp_path) == "one\n\ntwo\nlines\n\nthree\n\nfour"
    source = TextSource(tmp_path)
    assert source.prompts(9) == ["one", "two", "lines", "three", "four"]
    assert source.warnings == (
        f"{tmp_path}: README.md was left out",
        f"{tmp_path}: files with the suffix .pdf were left out",
    )


def test_folders_that_cannot_be_read(tmp_path):
    (tmp_path / "a.png").touch()
    with pytest.raises(qplug.UsageError, match="holds no text files"):
        read_text(tmp_path)
    (tmp_path / "b.txt").symlink_to(tmp_path / "gone")
    with pytest.raises(qplug.UsageError, match="leads nowhere"):
        read_text(tmp_path)
