import csv
import json
import sys

import pytest
import torch
from pretrained_folders import character_tokenizer, spelled, tiny_transformer

import qplug
from qplug.inputs.files import TextSource, check_data_paths
from qplug_metrics.likelihood import likelihood_metrics

TEXTS = [
    'She said "yes, no; maybe".',
    " two\r\nlines\tand a tab ",
    "",
    "NA",
    "007",
    "a,b,c;d;e|f",
    "last one",
]
WHOLE = 'She said "yes, no; maybe".\n\n two\nlines\tand a tab\n\nNA\n\n007\n\na,b,c;d;e|f\n\nlast one'
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]


def read(path, column=None, **options):
    source = TextSource(path, column, **options)
    (text,) = source.beginnings(10**6, 10**6)
    return text, [warning.removeprefix(f"{source.name}: ") for warning in source.warnings]


def write_csv(path, rows, delimiter=",", encoding="utf-8"):
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_parquet(path, rows):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


@torch.no_grad()
def test_the_same_texts_give_the_same_perplexity_in_every_format(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    paths = [tmp_path / "a.jsonl", write_parquet(tmp_path / "a.parquet", ROWS)]
    paths.append(write_csv(tmp_path / "a.tsv", ROWS, "\t", "utf-16"))
    for delimiter in ",;":
        for encoding in ("utf-8", "utf-8-sig"):
            paths.append(write_csv(tmp_path / f"{len(paths)}.csv", ROWS, delimiter, encoding))
    model, perplexities = tiny_transformer("llama"), []
    for path in paths:
        settings = qplug.Settings(data=str(path), seq_len=20)
        workload = qplug.text_workload(model, character_tokenizer(), settings)
        assert "".join(spelled(batch["input_ids"]) for batch in workload.evaluation) == WHOLE[:80]
        assert not workload.warnings
        metrics = likelihood_metrics(model, model, workload.evaluation)
        perplexities += [metric.value for metric in metrics if metric.name == "perplexity"]
    assert perplexities == perplexities[:1] * 7


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("columns", [("text",), ("id", "text"), ("text", "id")])
def test_cells_stay_as_they_were_written(tmp_path, delimiter, columns):
    path = write_csv(tmp_path / "a.csv", [{name: row[name] for name in columns} for row in ROWS], delimiter)
    assert read(path) == (WHOLE, [])
    assert TextSource(path).prompts(3) == [TEXTS[0], "two\nlines\tand a tab", "NA"]


@pytest.mark.parametrize(
    "content",
    [
        '\n,,\n ID , Text ,\n1,"a, b",\n\n2\n ID , Text ,\n3,c,,\n',
        'id, text\n1, "a, b"\n2, c',
        ',text\n0,"a, b"\n1,c',
        "text\na, b\nc",
        "sep=;\nid;text\n1;a, b\n2;c",
        "price, net;text\n9,50;a, b\n2;c",
        "price, net\ttext\n9\ta, b\n2\tc",
        "text, raw;text\n1;a, b\n2;c",
        'price; net|gross,text\n1,"a, b"\n2,c',
        "```csv\ntext\na, b\nc\n```\n",
    ],
)
def test_tables_as_people_type_them(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    assert read(tmp_path / "a.csv") == ("a, b\n\nc", [])


@pytest.mark.parametrize(
    "above",
    [
        "Reviews\n",
        "Reviews of March,\n",
        "Reviews; March, April\n\n",
        "# Exported: today\n# By: Al, Bo, Cy\n",
        "Exported,today\nBy,Al\n,\n",
        "Exported:,today\n",
        "Details,\n",
        "Content,\n",
        "Reviews, March 2024\n",
    ],
)
@pytest.mark.parametrize(("name", "column"), [("Text", None), ("body", "body")])
def test_what_is_above_the_header_is_passed_over_and_named(tmp_path, above, name, column):
    (tmp_path / "a.csv").write_text(f'{above}id,{name}\n1,"a, b"\n2,c')
    text, (warning,) = read(tmp_path / "a.csv", column)
    assert text == "a, b\n\nc" and warning.startswith(f"line {above.count(chr(10)) + 1} of a.csv names")


@pytest.mark.parametrize("name", ["prompt", "tags"])
@pytest.mark.parametrize("rows", [["logo, text, flat", "cat, photo, dark"], ["word", "text", "page"]])
def test_a_row_that_says_text_is_no_header(tmp_path, name, rows):
    (tmp_path / "a.csv").write_text("\n".join([name, *rows]))
    assert read(tmp_path / "a.csv")[0] == "\n\n".join(rows)


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize(
    "texts",
    [
        ['"Never again she said', "It rained", 'It measures 12"', "More"],
        ['"Never" she said', "42", 'a 12" screen', '"Open', "End"],
        ["First", '"Last'],
    ],
)
def test_bare_quotes_are_text(tmp_path, separator, texts):
    rows = [("id", "text"), *enumerate(texts)]
    (tmp_path / "a.tsv").write_text("".join(f"{first}{separator}{text}\n" for first, text in rows))
    assert read(tmp_path / "a.tsv")[0] == "\n\n".join(texts)


@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize("first", [7, "Al"])
@pytest.mark.parametrize(
    "text", ["There were\n1,200 of them", "def f():\n\treturn 1", "a\nb, c\nd, e", "a\n\n"]
)
def test_a_cell_of_several_lines_stays_one(tmp_path, delimiter, first, text):
    path = write_csv(tmp_path / "a.csv", [{"id": first, "text": text}] * 2, delimiter)
    assert TextSource(path).prompts(9) == [text.strip()] * 2


@pytest.mark.parametrize(
    "content",
    [
        'text\n"Never again she said\nIt rained\nIt measures 12"\nMore\n',
        'text\n"Never again\nshe said"\nIt rained, and then it snowed\n',
        'text\nA "good" one\n"Never again\nshe said"\n',
        'by,text\nAl,"Never again\nBo,It measures 12"\nCy,More\n',
    ],
)
def test_two_quotes_that_look_bare_are_not_taken_for_a_cell(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(qplug.UsageError, match=r"line \d: a quote opens here .* could also be a row"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize("other", ["plain", "a, b", 'a "b"', "c\nd"])
@pytest.mark.parametrize("order", [1, -1])
def test_lines_in_one_column_are_a_cell_and_are_named_unless_others_are_quoted(tmp_path, other, order):
    texts = ["one\ntwo", other][::order]
    text, warnings = read(write_csv(tmp_path / "a.csv", [{"text": text} for text in texts]))
    assert text == "\n\n".join(texts)
    assert ["2 lines between two quotes were read as one cell" in each for each in warnings] == [True] * (
        other == "plain"
    )


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("Reviews\ntext\nIt works\nIt broke", None),
        ("Content\n\nText\nIt works\nIt broke", None),
        ("Reviews,\ntext,\nIt works,\nIt broke,", None),
        ("Content\nby,text\nAl,It works\nBo,It broke", None),
        ("Reviews\nbody\nIt works\nIt broke", "body"),
        ("Reviews\nby;body\nAl;It works\nBo;It broke", "body"),
    ],
)
def test_a_title_of_one_word_is_passed_over(tmp_path, content, column):
    (tmp_path / "a.csv").write_text(content)
    text, warnings = read(tmp_path / "a.csv", column)
    assert text == "It works\n\nIt broke" and "names the columns" in warnings[0]


@pytest.mark.parametrize("rest", ["body\nIt works\nIt broke", "by,body\nAl,a\nBo,b"])
def test_a_word_that_may_be_a_title_or_a_header_takes_a_column(tmp_path, rest):
    (tmp_path / "a.csv").write_text(f"Reviews\n{rest}")
    with pytest.raises(
        qplug.UsageError, match=r"'Reviews' on line 1 may name .* 'body' on line 2; .* --column"
    ):
        read(tmp_path / "a.csv")
    assert read(tmp_path / "a.csv", "Reviews") == (rest.replace("\n", "\n\n"), [])


def test_a_long_cell(tmp_path):
    assert read(write_csv(tmp_path / "a.csv", [{"id": 1, "text": "a" * 200_000}]))[0] == "a" * 200_000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "title;review\na;b", "line 2: .* pick from 'title', 'review' with --column"),
        ("a.csv", "My reviews\nid,body\n1,a", "'My reviews' .* remove the lines above the header"),
        ("a.csv", "Reviews\nid, body\n1, a", "pick from 'id', 'body'"),
        ("a.csv", "Content\nid,body\n1,a", "pick from 'id', 'body'"),
        ("a.csv", "kind,body\ntext,a\nimage,b", "pick from 'kind', 'body'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d', "line 4: 3 cells under 2 columns"),
        ("a.csv", 'id,text\n1,"a "b"\nc, d"', "line 2: not a valid row"),
        ("a.tsv", 'by\ttext\nAl\t"a\nBo\t12"', "line 2: a quote opens here .* could also be a row"),
        ("a.csv", 'id,text\n1,"a, b\n2,c\n3,12"', "line 2: 3 cells under 2 columns"),
        ("a.csv", 'label,text\n1,"a\n0,b\n0,12"', "line 2: a quote opens here"),
        ("a.tsv", 'id\ttext\n1\t"a\n2\tb\n3\tc\td', "line 4: 3 cells"),
        ("a.csv", "text,text\na,b", "two columns have one name"),
        ("a.csv", "id,text\n", "holds no text"),
        ("a.parquet", "id,text\n1,a", "as Parquet"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(qplug.UsageError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(("name", "write"), [("a.csv", write_csv), ("a.parquet", write_parquet)])
def test_columns_are_picked_and_those_left_out_are_named(tmp_path, name, write):
    path = write(tmp_path / name, [{"stars": 5, "title": "Good", "text": "It works"}])
    assert read(path) == ("It works", ["the column 'title' was left out; --column picks what is read"])
    assert read(path, "title") == ("Good", [])
    assert read(path, "Title, text") == ("Good\n\nIt works", [])
    assert "no column 'body'" in read(path, "body,text")[1][0]
    with pytest.raises(qplug.UsageError, match="no column 'body'; pick from 'stars', 'title', 'text'"):
        read(path, "body")
    path = write(tmp_path / name, [{"sentence": "a"}, {"sentence": None}, {"sentence": "b"}])
    assert read(path) == ("a\n\nb", ["its only column, 'sentence', was taken for the text"])


@pytest.mark.parametrize("name", ["a.parquet", "a.PQ", "a.parquet.gzip"])
def test_parquet_as_other_programs_write_it(tmp_path, name):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def read_table(*columns, names):
        parquet.write_table(pyarrow.table(list(columns), names=names.split()), tmp_path / name)
        return read(tmp_path / name)[0]

    texts, never = ["a", "Caf\xe9"], pyarrow.array([2**60, 0], pyarrow.timestamp("ms"))
    assert read_table([text.encode() for text in texts], never, names="text until") == "a\n\nCaf\xe9"
    assert read_table(texts, [3, 9], names="body __index_level_0__") == "a\n\nCaf\xe9"
    assert read_table(texts, [float("nan")] * 2, texts, names="prompt input output").split() == [
        *"aa",
        *texts[1:] * 2,
    ]
    with pytest.raises(qplug.UsageError, match="two columns have one name"):
        read_table(texts, texts, names="text text")


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(qplug.UsageError, match=r"pip install 'qplug-quant\[data\]'"):
        read(tmp_path / "a.parquet")


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


def test_a_saved_data_set(tmp_path, datasets):
    splits = {
        name: datasets.Dataset.from_dict({"text": [f"of {name}"]}) for name in ("train", "test", "more")
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    check_data_paths(qplug.Settings(data=str(tmp_path), calibration=f"{tmp_path}:split=more"))
    assert read(tmp_path)[0] == "of test"
    assert read(tmp_path, calibration=True)[0] == read(tmp_path / "train")[0] == "of train"
    assert read(f"{tmp_path}:split=more")[0] == "of more"
    for option, message in {
        ":split=tset": "has the splits train, test, more",
        ":splt=test": "did you mean 'split'",
        ":config=a": "leave out config=",
        "/train:split=test": "leave out split=",
    }.items():
        with pytest.raises(qplug.UsageError, match=message):
            read(f"{tmp_path}{option}")
    settings = qplug.Settings(data=str(tmp_path), calibration=f"{tmp_path}:split=test", seq_len=4)
    with pytest.raises(qplug.UsageError, match="repeats the data"):
        qplug.text_workload(tiny_transformer("llama"), character_tokenizer(), settings)


def test_a_name_is_streamed_and_the_report_gives_its_split(tmp_path, datasets, monkeypatch):
    write_parquet(tmp_path / "validation.parquet", ROWS)
    write_parquet(tmp_path / "train.parquet", [{"id": 0, "text": "x" * 20}])
    load, calls = datasets.load_dataset, []

    def from_folder(name, config, **options):
        calls.append((name, config, options))
        if config != "small":
            raise ValueError("no such config")
        return load(str(tmp_path), cache_dir=str(tmp_path / ".cache"), **options)

    monkeypatch.setattr(datasets, "load_dataset", from_folder)
    name = "some-org/texts-v1.5:config=small"
    settings = qplug.Settings(data=name, calibration=name, seq_len=20)
    workload = qplug.text_workload(tiny_transformer("llama"), character_tokenizer(), settings)
    assert calls == [("some-org/texts-v1.5", "small", {"streaming": True})] * 2
    assert spelled(workload.kwargs["input_ids"]) == WHOLE[:20]
    assert workload.details["inputs"] == f"{name}:split=validation"
    assert workload.calibration().source == f"1 x 20 tokens of {name}:split=train"
    with pytest.raises(qplug.UsageError, match=r"cannot open the data set .*no such config"):
        read("some-org/texts")


@pytest.mark.parametrize("path", ["texts", "absent/a.txt", "here/texts", "./absent/texts", "a/b/c"])
def test_a_mistyped_path_is_not_taken_for_a_name(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    with pytest.raises(qplug.UsageError, match="does not exist"):
        check_data_paths(qplug.Settings(data=path))
