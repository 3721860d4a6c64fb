"""Files that are too deep or too large, and messages that quote control characters."""

import json
import os

import pytest
import tiny_models
from command_line import MODEL

import qplug
from qplug.errors import one_line
from qplug.json_format import MAX_LEVELS, MAX_MEBIBYTES


@pytest.mark.parametrize(
    ("name", "line"),
    [("qplug.json", f"quantize --model {MODEL} --backend dense --out out"), ("report.json", "report out")],
)
@pytest.mark.parametrize("levels", [MAX_LEVELS + 1, 100_000, None])
def test_a_file_past_a_limit_gets_one_line(project, name, line, levels):
    (project.folder / "out").mkdir()
    project.write(f"out/{name}", "[" * levels + "]" * levels if levels else "")
    if not levels:
        os.truncate(project.folder / "out" / name, MAX_MEBIBYTES * 2**20 + 1)
    done = project.call(line)
    (message,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert ("more than 64 levels deep" if levels else "larger than 128 MiB") in message


def test_a_report_at_the_limit_is_read(project):
    report = {"schema": 1, "environment": {}, "workload": {}, "results": []}
    later = json.loads("[" * (MAX_LEVELS - 1) + "]" * (MAX_LEVELS - 1))
    project.write("report.json", json.dumps(report | {"later": later}))
    assert project.call("report report.json --format json").returncode == 0


@pytest.mark.parametrize(
    "line", ["run --model bad.py:build --backends dense", "run --data \x1b[2Jboom", "run --\x1b[2Jboom"]
)
def test_escape_codes_in_an_error_stay_text(project, line):
    project.write("bad.py", 'def build():\n    raise RuntimeError("\\x9b\\x1b[2Jboom")\n')
    done = project.call(line)
    assert r"\x1b[2Jboom" in done.stdout + done.stderr
    assert not {"\x1b", "\x9b"} & set(done.stdout + done.stderr)


def test_escape_codes_in_a_python_error_stay_text(tmp_path):
    with pytest.raises(qplug.CheckpointError, match=r"\\x1b\[2Jé is not a model"):
        qplug.load(tmp_path / "\x1b[2Jé", tiny_models.mlp())
    assert one_line(ValueError("\x1b[2J\n\x07")) == r"ValueError: \x1b[2J \x07"
