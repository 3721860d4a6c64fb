"""What saving and loading may do to the files in and around a folder."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny_models
import torch
from command_line import MODEL, Project

import qplug
from qplug.checkpoint import contents as save_contents
from qplug.checkpoint.folder import TUNING_JOURNAL, check_destination
from qplug.checkpoint.save_and_load import check_saveable

INPUT = torch.linspace(-2, 2, 192).view(3, 64)
TOKENS = torch.arange(1, 9)[None]


class Files:
    """A companion that writes these files."""

    def __init__(self, *names):
        self.names = names

    def save_pretrained(self, folder):
        for name in self.names:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text("saved\n")


def save(folder, *names):
    model = tiny_models.mlp()
    torch.nn.init.normal_(model[0].weight)
    qplug.save(model, folder, companions={"tokenizer": Files(*names)})
    return model


def holds(folder, model):
    return torch.equal(qplug.load(folder, tiny_models.mlp())(INPUT), model(INPUT))


def contents(folder):
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


def interrupt_a_save(folder, *names):
    """Leaves what a kill just after the commit would."""
    model = save(folder.with_name("pending"), *names)
    folder.with_name("pending").rename(folder / ".qplug-committed")
    return model


@pytest.mark.parametrize("moved", [[], ["config.json"], ["generation_config.json", "model.safetensors"]])
def test_loading_an_interrupted_save_writes_nothing(tmp_path, moved):
    model, folder = tiny_models.llama(), tmp_path / "model"
    model.generation_config.max_new_tokens = 3
    qplug.save(tiny_models.gpt2(), folder)
    qplug.save(model, tmp_path / "pending")
    pending = (tmp_path / "pending").rename(folder / ".qplug-committed")
    for name in moved:
        (pending / name).replace(folder / name)
    before = contents(tmp_path), folder.stat().st_mtime_ns
    loaded = qplug.load(folder)
    assert qplug.load_companions(folder, loaded) == {}
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
    assert loaded.generation_config.max_new_tokens == 3
    assert (contents(tmp_path), folder.stat().st_mtime_ns) == before


def test_a_folder_of_links_loads_as_in_the_hubs_cache(tmp_path):
    model = save(tmp_path / "blobs")
    shutil.copytree(tmp_path / "blobs", tmp_path / "snapshot", copy_function=os.symlink)
    assert holds(tmp_path / "snapshot", model)
    assert holds(tmp_path / "snapshot", save(tmp_path / "snapshot"))
    assert holds(tmp_path / "blobs", model)


@pytest.mark.parametrize("case", ["written", "deleted", "interrupted", "taken", "committed"])
def test_nothing_changes_behind_a_link(tmp_path, case):
    folder, outside = tmp_path / "model", tmp_path / "outside"
    model = save(folder, *["sub/a.txt"] * (case == "deleted"))
    link = folder / "sub"
    if case in ("interrupted", "taken"):
        model = interrupt_a_save(folder, "sub/a.txt")
    if case == "taken":
        link = folder / ".qplug-committed/sub"
    if case == "committed":
        link = folder / ".qplug-committed"
        save(outside)
    elif link.exists():
        link.rename(outside)
    else:
        outside.mkdir()
    link.symlink_to(outside)
    before = contents(tmp_path)
    assert holds(folder, model)
    with pytest.raises(qplug.CheckpointError, match="will not save through the link"):
        save(folder, *["sub/a.txt"] * (case == "written"))
    assert contents(tmp_path) == before


@pytest.mark.parametrize("earlier", ["save", "failed search", "interrupted save"])
@pytest.mark.parametrize(("mine", "written"), [("a.txt", "a.txt"), ("sub", "sub/a.txt")])
def test_a_file_that_no_save_wrote_is_not_overwritten(tmp_path, earlier, mine, written):
    folder = tmp_path / "model"
    folder.mkdir()
    if earlier == "save":
        save(folder)
    elif earlier == "failed search":
        (folder / TUNING_JOURNAL).touch()
    else:
        interrupt_a_save(folder, written)
    (folder / mine).write_text("mine")
    before = contents(folder)
    with pytest.raises(
        qplug.CheckpointError, match=f"will not overwrite .*{mine}, which no earlier save wrote"
    ):
        save(folder, written)
    assert contents(folder) == before
    (folder / mine).rename(folder / "kept")
    assert holds(folder, save(folder, written))


@pytest.mark.parametrize("written", [["a.txt"], []])
def test_an_edited_file_is_neither_overwritten_nor_deleted(tmp_path, written):
    save(tmp_path, "a.txt")
    (tmp_path / "a.txt").write_text("edited")
    for attempt in (lambda: check_destination(tmp_path), lambda: save(tmp_path, *written)):
        with pytest.raises(qplug.CheckpointError, match=r"a\.txt, which was edited after saving"):
            attempt()
    assert (tmp_path / "a.txt").read_text() == "edited"


def test_what_a_save_would_refuse_is_known_before_the_work(tmp_path):
    save(tmp_path, "a.txt")
    (tmp_path / "b.txt").write_text("mine")
    check_saveable(tiny_models.mlp(), tmp_path, {"tokenizer": Files("a.txt", "c.txt")})
    for folder, companions, message in [
        (tmp_path, {"tokenizer": Files("b.txt")}, "b.txt, which no earlier save wrote"),
        (tmp_path, {"tokenizer": object()}, "has no save_pretrained"),
        (tmp_path / "b.txt/out", {}, "b.txt is a file"),
    ]:
        with pytest.raises(qplug.CheckpointError, match=message):
            check_saveable(tiny_models.mlp(), folder, companions)


def test_damaged_tensors_can_be_saved_again(tmp_path):
    save(tmp_path)
    os.truncate(tmp_path / "model.safetensors", 10)
    assert holds(tmp_path, save(tmp_path))


def test_a_second_save_waits_for_the_first(tmp_path):
    writing, overtaken = threading.Event(), threading.Event()

    class Slow:
        def save_pretrained(self, folder):
            writing.set()
            assert not overtaken.wait(0.5)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(qplug.save, tiny_models.mlp(), tmp_path, companions={"tokenizer": Slow()})
        assert writing.wait(60)
        second = save(tmp_path)
        overtaken.set()
        first.result()
    assert holds(tmp_path, second)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.safetensors", "qplug.json"]


def test_many_saves_at_once_leave_one_of_them(tmp_path):
    with ThreadPoolExecutor(6) as pool:
        models = list(pool.map(lambda index: save(tmp_path / "new", f"{index}.txt"), range(12)))
    (winner,) = (tmp_path / "new").glob("*.txt")
    assert holds(tmp_path / "new", models[int(winner.stem)])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("saved", "found"), [("\n", "\r\n"), ("\r\n", "\n")])
def test_changed_line_endings_spoil_nothing(tmp_path, monkeypatch, saved, found):
    def convert(folder, newline):
        for path in folder.glob("*.json"):
            path.write_text(path.read_text(), newline=newline)

    model, write = tiny_models.llama(), save_contents.write_tensors
    monkeypatch.setattr(
        save_contents,
        "write_tensors",
        lambda folder, *rest: convert(folder, saved) or write(folder, *rest),
    )
    qplug.save(model, tmp_path)
    convert(tmp_path, found)
    assert torch.equal(qplug.load(tmp_path)(TOKENS).logits, model(TOKENS).logits)
    qplug.save(model, tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("silu", "relu"), newline=found)
    with pytest.raises(qplug.CheckpointError, match="altered"):
        qplug.load(tmp_path)


@pytest.mark.parametrize("earlier", ["save", "failed search"])
def test_an_earlier_recipe_and_report_are_set_aside(tmp_path, earlier):
    names = ["recipe.toml", "report.html", "report.json"]
    if earlier == "save":
        save(tmp_path)
    else:
        (tmp_path / TUNING_JOURNAL).touch()
    for number in "12":
        for name in names:
            (tmp_path / name).write_text(number)
        with pytest.warns(
            UserWarning, match=rf"\(recipe.toml, report.html, report.json\) to .*earlier-{number}"
        ):
            save(tmp_path)
        assert not any((tmp_path / name).exists() for name in names)
    assert {(tmp_path / "earlier-1" / name).read_text() for name in names} == {"1"}
    assert {(tmp_path / "earlier-2" / name).read_text() for name in names} == {"2"}


def test_a_refused_save_leaves_the_recipe_and_any_save_leaves_a_report_of_the_users(tmp_path):
    save(tmp_path)
    (tmp_path / "report.md").write_text("mine")
    save(tmp_path)
    (tmp_path / "recipe.toml").touch()
    with pytest.raises(qplug.CheckpointError, match="will not overwrite"):
        save(tmp_path, "report.md")
    assert (tmp_path / "recipe.toml").exists() and (tmp_path / "report.md").read_text() == "mine"


@pytest.mark.filterwarnings("ignore:moved what")
def test_a_search_keeps_its_own_recipe_and_a_later_command_says_where_that_went(tmp_path):
    project, out = Project(tmp_path), tmp_path / "out"
    search = "--backends dense:kernel=reference --objective size --max-error 0.1 --repeats 1"
    assert project.call(f"tune --model {MODEL} {search} --out out").returncode == 0
    assert not (out / "earlier-1").exists()
    recipe = (out / "recipe.toml").read_text()
    done = project.call(f"quantize --model {MODEL} --backend fp8 --out out --format json")
    assert json.loads(done.stdout)["warnings"][-1].endswith("report.md) to out/earlier-1")
    assert (out / "earlier-1/recipe.toml").read_text() == recipe
    assert [*out.glob("recipe.*"), *out.glob("report.*")] == []
