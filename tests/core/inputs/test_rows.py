import numpy as np
import pytest
import soundfile
import task_models
from pretrained_folders import build
from task_data import write_rows
from task_models import tone, write_noises

import qplug


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {
        "classifier": task_models.classifier(folder / "a"),
        "stars": task_models.classifier(folder / "b", "123"),
        "embedder": task_models.embedder(folder / "c"),
        "translator": task_models.translator(folder / "d"),
    }


def file_of(folder, content):
    if isinstance(content, list):
        return write_rows(folder / "data.jsonl", content)
    (folder / "data.csv").write_text(content)
    return folder / "data.csv"


@pytest.mark.parametrize(
    ("model", "content", "targets"),
    [
        ("classifier", "Text;Label\na;positive\nbb; 0 \nccc;1.0\ndddd;\neeeee;-1\n", [1, 0, 1, None, None]),
        ("classifier", [{"sentence": "a", "label": True}, {"sentence": "bb", "label": "Negative"}], [1, 0]),
        ("classifier", "premise,hypothesis,labels\na,b,TRUE\nc,dd,FALSE\n", [1, 0]),
        ("classifier", "text,label\na,-1\n", ()),
        ("stars", "text,label\na,1\nbb,3\n", [0, 2]),
        ("stars", "text,label\na,1\nbb,0\n", [1, 0]),
        ("stars", [{"text": "a", "label": 1}], [1]),
        ("translator", [{"instruction": "Translate.", "input": "Tag", "output": "day"}], ["day"]),
        ("translator", "source,target\na,007\nbb,\n", ["007", None]),
    ],
)
def test_labels_as_people_write_them(tmp_path, models, model, content, targets):
    assert build(models[model], data=file_of(tmp_path, content)).examples.targets == targets


def test_pairs_and_passages_in_a_table(tmp_path, models):
    pairs = build(
        models["embedder"], data=file_of(tmp_path, "sentence1;sentence2;score\na;bb;3,5\nccc;a;1\n")
    )
    assert pairs.examples.pairs == [(0, 1, 3.5), (2, 0, 1)]
    table = "query,positive,negative\na,\"['bb', 'ccc']\",dddd\na,[1] eeeee,\n"
    assert build(models["embedder"], data=file_of(tmp_path, table)).examples.relevant == {0: {1, 2, 4}}


@pytest.mark.parametrize(
    ("model", "content", "message"),
    [
        (
            "classifier",
            "text,label\na,1\nb,neutral\n",
            "line 3: the model has no label 'neutral'.*'POSITIVE'",
        ),
        (
            "classifier",
            [{"text": "a", "label": 2}],
            "line 1: the model has no label 2; give an index from 0 to 1",
        ),
        ("classifier", [{"text": "a", "label": 0.5}], "line 1: the model has no label 0.5"),
        ("classifier", [{"text": "a", "label": [0, 1]}], r"line 1: the model has no label \[0, 1\]"),
        ("classifier", [{"text": "a", "label": 1}, {"text": "b"}], "line 2: it lacks the column 'label'"),
        (
            "classifier",
            [{"text": "a"}, {"text": "b", "text_pair": "c"}],
            "line 1: it lacks the column 'text_pair'",
        ),
        ("classifier", [{"label": 1}], "line 1: it has a 'label' but no text"),
        (
            "stars",
            "text,label\na,1\nb,2\n",
            "line 2: the label '1' is the index of one class and the name of another",
        ),
        (
            "embedder",
            [{"sentence1": "a", "score": 1}],
            "line 1: it has the column 'sentence1' but not 'sentence2'",
        ),
        ("embedder", "sentence1,sentence2\na,b\n", "line 2: a pair needs the column 'score'"),
        (
            "embedder",
            "sentence1,sentence2,score\na,b,high\n",
            "line 2: its 'score' must be a number, not 'high'",
        ),
        ("embedder", "query,positive\na,b\nc,\n", "line 3: its 'positive' is empty"),
        ("embedder", [{"query": "a"}], "line 1: it has the column 'query' but not 'positive'"),
        ("translator", [{"target": "a"}], "line 1: it has a 'target' but no text; add the column 'source'"),
        ("translator", [{"source": {"en": "a"}}], "line 1: its 'source' is not text"),
    ],
)
def test_a_faulty_row_gets_one_line_that_names_it(tmp_path, models, model, content, message):
    with pytest.raises(qplug.UsageError, match=rf"data\.\w+, {message}") as caught:
        build(models[model], data=file_of(tmp_path, content))
    assert "\n" not in str(caught.value)


def test_how_many_rows_are_read(tmp_path, models):
    data = file_of(tmp_path, [{"source": str(number)} for number in range(130)])
    workload = build(models["translator"], data=data)
    assert workload.details["samples"] == 128 and "only its first 128 rows" in workload.warnings[0]
    assert build(models["translator"], data=data, samples=130).warnings == ()
    with pytest.raises(qplug.UsageError, match="has 130 rows, but 131 are needed; lower --samples"):
        build(models["translator"], data=data, samples=131)
    (tmp_path / "copy.txt").write_text("5\n7\nother\n")
    with pytest.raises(qplug.UsageError, match="repeats the data"):
        build(models["translator"], data=data, calibration=tmp_path / "copy.txt")


def sounds_in(folder, **flags):
    return qplug.read_sounds(qplug.Settings(data=str(folder), **flags), 16_000)


@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [
        ("a.wav", 8000, 1),
        ("a.WAV", 44_100, 2),
        ("a.flac", 48_000, 6),
        ("a.ogg", 22_050, 2),
        ("a.mp3", 44_100, 2),
    ],
)
def test_sound_of_any_rate_and_channels_comes_out_the_same(tmp_path, name, rate, channels):
    spread = np.linspace(0.5, 1.5, channels) if channels > 1 else np.ones(1)
    soundfile.write(tmp_path / name, tone(rate)[:, None] * spread, rate)
    (tmp_path / "a.txt").write_text("\ufeffA tone.\r\n")
    ((sound,), _, warnings) = sounds_in(tmp_path)
    assert (sound.name, sound.transcript, warnings) == (name, "A tone.", ())
    np.testing.assert_allclose(sound.samples[2000:-2000], tone(16_000)[2000:-2000], atol=0.03)


def test_a_file_that_is_not_sound_is_named(tmp_path):
    folder = write_noises(tmp_path / "data", ["one", ""])
    assert "1 of its sounds have no transcript" in sounds_in(folder)[2][0]
    with pytest.raises(qplug.UsageError, match="repeats the data"):
        sounds_in(folder, calibration=str(write_noises(tmp_path / "copy", [""])))
    for name in ("notes.wav", "memo.m4a"):
        (folder / name).write_text("No sound.")
        with pytest.raises(qplug.UsageError, match=rf"cannot read \S+{name} as sound .*save it as WAV"):
            sounds_in(folder)
    soundfile.write(folder / "empty.wav", np.zeros(0), 16_000)
    with pytest.raises(qplug.UsageError, match=r"empty\.wav holds no usable sound"):
        sounds_in(folder)
