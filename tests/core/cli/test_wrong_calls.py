import sys

import pytest
from command_line import MODEL

from qplug.cli import main


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("run --backends sprase", "did you mean 'sparse'"),
        ("run --backends dense:mink=3", "did you mean 'min_k'"),
        ("run --backends bnb:kind=nf3", "did you mean 'nf4'"),
        ("run --backends dense,dense", "listed twice"),
        ("run --backends ,", "no backend was given"),
        ("run --backend dense", "--backends"),
        ("rnu", "'run'"),
        ("run --dtype flaot16", "'--dtype': 'flaot16' is unknown; did you mean 'float16'"),
        ("run --format jsn", "'--format': 'jsn' is unknown; did you mean 'json'"),
        ("run --repeats 0", "--repeats"),
        ("run --batch many", "--batch"),
        ("run --timeout nan", "--timeout must be more than 0"),
        ("run --data missing.txt", "missing.txt does not exist"),
        ("run --recipe missing.toml", "cannot read the recipe"),
        ("run --out model.py", "cannot write to model.py"),
        ("run --out model.py/below", "cannot write to model.py/below"),
        ("quantize --out saved", "give either --backend"),
        ("quantize --backend dense,bnb --out saved", "takes one variant"),
        ("quantize --backend dense --out .", "empty"),
        ("bench linear --shapes 1281", "did you mean '1280'"),
        ("bench linear --shapes 0x64", "such as 3072x12288"),
        ("bench linear --m 1,-2", "--m takes whole numbers"),
        ("bench linear --backends coreml", "exports whole models"),
    ],
)
def test_one_line_names_the_fix_and_nothing_is_written(project, monkeypatch, capsys, line, expected):
    monkeypatch.chdir(project.folder)
    before = set(project.folder.iterdir())
    with pytest.raises(SystemExit) as exit:
        main(line.split())
    output, errors = capsys.readouterr()
    assert (exit.value.code, output) == (2, "")
    assert len(errors.splitlines()) == 1
    assert expected in errors
    assert set(project.folder.iterdir()) == before


def test_a_missing_model_gets_one_line_and_keeps_an_earlier_report(project):
    (project.folder / "out").mkdir()
    project.write("out/report.json", "earlier")
    done = project.call("run --model absent.py:build --backends dense:kernel=reference --out out")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "qplug: the model file absent.py does not exist\n"
    assert (project.folder / "out/report.json").read_text() == "earlier"


def test_a_device_that_is_not_here_is_a_wrong_call(project):
    done = project.run(f"quantize --model {MODEL} --backend dense --device cuda --out saved")
    assert done.returncode == 2
    assert done.stderr == "qplug: --device cuda is not available to torch here; choose from cpu\n"
    assert not (project.folder / "saved").exists()


@pytest.mark.parametrize(
    "line",
    ["--help", "tune --help", "bench bsr matvec --help", "backends", "run --backends dense:kernel=none"],
)
def test_the_command_imports_no_torch_and_no_plugin(project, line):
    script = (
        "import sys, atexit; from qplug.cli import main; "
        "atexit.register(lambda: print([m for m in sys.modules if m.startswith(('torch', 'qplug_'))])); "
        "main()"
    )
    assert project.run(line, [sys.executable, "-c", script]).stdout.splitlines()[-1] == "[]"
